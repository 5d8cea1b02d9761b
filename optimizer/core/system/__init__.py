"""This machine: its CPU, GPUs, installed packages, and the runtimes that engines can be built for."""
