"""Arrays and what is said of them: signatures, shape profiles, batches, and the distance between two."""
