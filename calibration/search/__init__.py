"""Which layers lose the accuracy, and how few can stay in float."""
