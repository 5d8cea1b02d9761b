"""How an engine's outputs are scored: against the reference's and the labels, with intervals, and against limits.

Every metric is a value: `output_metrics` declares those of tensors, and each task its own. The rest names none.
"""
