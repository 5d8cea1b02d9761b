"""Keys, and the store of finished steps on this disk and at a URL."""
