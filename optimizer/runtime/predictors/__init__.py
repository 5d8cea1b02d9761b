"""The jobs that differ from the usual one: those that write text, and those that transcribe."""
