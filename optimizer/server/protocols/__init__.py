"""One file for each protocol's routes. A handler takes an `Exchange`, and gives a response or raises."""
