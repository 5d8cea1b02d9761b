"""The built-in passes, one a file. Each imports heavy libraries inside `run`, so that planning stays fast."""
