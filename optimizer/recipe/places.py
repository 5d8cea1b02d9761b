"""A place in a recipe: the keys and indices that lead to a value."""

Place = tuple[str | int, ...]


def dotted(place: Place) -> str:
    """As in `passes[3].int8`."""
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
