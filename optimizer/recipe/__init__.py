"""Reading a recipe: YAML with line numbers, variables, validation and the default pipeline."""
