"""Where steps run: worker processes on this host, or a Ray cluster."""
