"""Recordings of any length: how they are read, cut into windows, and their transcripts joined."""
