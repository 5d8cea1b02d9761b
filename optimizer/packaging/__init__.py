"""Configurations that serve a validated engine as it was validated."""
