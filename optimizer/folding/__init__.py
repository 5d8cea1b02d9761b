"""What `fold` moves into an engine: the last steps of preprocessing, and a task's decoding."""
