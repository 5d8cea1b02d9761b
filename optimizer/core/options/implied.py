"""A step that a pass or a data source asks for, by name and options."""

from dataclasses import dataclass

from optimizer.core.options import Options


@dataclass(frozen=True)
class Implied:
    """A step that the recipe need not spell out. Those that would do the same work are merged."""

    name: str
    options: Options | None = None


class ForData(Options):
    """The options of an implied step that only names a data set."""

    data: str
