"""How an engine's outputs are scored: against the reference's and the labels, with intervals, and against limits."""
