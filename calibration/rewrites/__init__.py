"""Rewrites that change a graph's form and keep its results."""
