"""From a recipe's entries to steps, with what each needs and where it can run."""
