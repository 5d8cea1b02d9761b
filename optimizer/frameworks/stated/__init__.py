"""What a model's own files say of its job, in our terms. One module reads each library's files, without that library.

Settings are a closed world. A reader obeys a key, knows that it changes no result, or returns it as `Unread`. An unread
key stops the run in `fidelity`, unless the model's library has shown there that it changes nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# What a judge can compare, and so the stage that a key belongs to. No judge looks at the last.
PREPROCESSING, RESULTS, UNJUDGED = "preprocessing", "results", "unjudged"
# These say who wrote a file.
_PROVENANCE = ("transformers_version", "processor_class", "name_or_path")


@dataclass(frozen=True)
class Unread:
    file: str
    key: str
    stage: str = PREPROCESSING

    def __str__(self) -> str:
        return f"`{self.key}` in {self.file}"


@dataclass(frozen=True)
class Stated:
    # Keys of a data set.
    preprocessing: dict[str, Any] = field(default_factory=dict)
    # Settings of tasks, by the task's name.
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    unread: list[Unread] = field(default_factory=list)

    def __or__(self, other: Stated) -> Stated:
        return Stated(self.preprocessing | other.preprocessing, self.tasks | other.tasks, self.unread + other.unread)


class Keys(Mapping[str, Any]):
    """A file's settings, which remembers those that were looked up. A null is the same as no key."""

    def __init__(self, file: str, given: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        self.file = file
        self._given = {key: value for key, value in given.items() if value is not None}
        self.defaults = defaults or {}
        self._read: set[str] = set()
        self._refused: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self._given[key] if key in self._given else self.defaults[key]

    def __iter__(self) -> Iterator[str]:
        return iter({**self.defaults, **self._given})

    def __len__(self) -> int:
        return len({**self.defaults, **self._given})

    def refuse(self, key: str) -> None:
        """Mark a key whose value cannot be obeyed."""
        self._refused.append(key)

    def expect(self, key: str, *obeyed: Any) -> None:
        """Refuse a key that has any value but these."""
        if key in self and self[key] not in obeyed:
            self.refuse(key)

    def unread(self, inert: Collection[str] = (), stage: str = PREPROCESSING) -> list[Unread]:
        """Return the refused keys, and those that nobody looked up and that are neither off nor at their default."""
        skipped = {*self._read, *inert, *_PROVENANCE}
        changed = (k for k, v in self._given.items() if (v != self.defaults[k] if k in self.defaults else v))
        others = (key for key in changed if not key.startswith("_"))
        keys = dict.fromkeys([*self._refused, *(key for key in others if key not in skipped)])
        return [Unread(self.file, key, stage) for key in keys]
