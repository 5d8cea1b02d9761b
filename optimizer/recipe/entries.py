"""One pass with its options, at its place among a recipe's others."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from optimizer.api import Pass, Traits
from optimizer.core.options import Names, Options
from optimizer.recipe import defaults, registry
from optimizer.recipe.document import Document, Place
from optimizer.recipe.validation import validate
from optimizer.runtime import InputError, OptimizeError, suggest


def _check_identifier(text: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]*", text):
        raise ValueError(f"`{text}` becomes part of a file name. Use letters, digits, `-`, `_` and `.`.")
    return text


Identifier = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_check_identifier)]


class EntryOptions(Options):
    id: Identifier | None = None
    """The default is the pass's name, then `NAME-2`."""
    needs: Names | None = None
    """The entries that this one follows. The default is the one above it."""
    target: Names | None = None
    """Run this entry, and those that follow it, only for these targets."""
    timeout: PositiveFloat | None = None
    """Seconds after which the step is ended and fails."""
    cpus: PositiveInt | None = None
    """On Ray: the CPUs to reserve. The default is 4, or the whole node for a step that measures time."""


@dataclass(frozen=True)
class Entry:
    id: str
    name: str
    options: Options
    needs: tuple[str, ...]
    only: tuple[str, ...] | None
    place: Place
    timeout: float | None = None
    cpus: int | None = None
    # The id of an earlier entry that builds. This one runs only if that engine fails a gate.
    instead_of: str | None = None

    @property
    def definition(self) -> Pass[Any]:
        return registry.get(self.name)

    @property
    def traits(self) -> Traits:
        return self.definition.traits(self.options) if self.definition.traits else Traits()


def unique_id(name: str, taken: set[Any]) -> str:
    """Return the first of `NAME`, `NAME-2`, `NAME-3`... that is not taken."""
    candidates = (name if count == 1 else f"{name}-{count}" for count in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)


def _split_entry(item: Any, document: Document, place: Place) -> tuple[str, dict[str, Any]]:
    if isinstance(item, dict) and len(item) > 1:
        problem = f" has several keys ({', '.join(item)}). Indent a pass's options further than its name."
        raise document.error(place, problem)
    name, options = next(iter(item.items())) if isinstance(item, dict) and item else (item, None)
    if name not in registry.names() or registry.get(name).internal:
        public = [known for known in registry.names() if not registry.get(known).internal]
        raise document.error(place, f": `{name}` is not a pass. {suggest(name, public)}")
    if not isinstance(options, dict | None):
        raise document.error((*place, name), f" must be a mapping of options, not `{options}`.")
    return name, options or {}


def parse_entries(
    items: list[Any], document: Document, targets: list[str], errors: list[OptimizeError], within: Place = ()
) -> dict[str, Entry]:
    """Return the entries of the `passes` that stand `within` this block, and add to `errors` what is wrong."""
    parsed: list[tuple[str, EntryOptions, Options, Place]] = []
    for index, item in enumerate(items):
        try:
            name, given = _split_entry(item, document, (*within, "passes", index))
            place = (*within, "passes", index, name)
            shared = {key: value for key, value in given.items() if key in EntryOptions.model_fields}
            common = validate(EntryOptions, shared, document, place)
            own = {key: value for key, value in given.items() if key not in EntryOptions.model_fields}
            options = validate(registry.get(name).options, own, document, place, EntryOptions.model_fields)
            parsed.append((name, common, options, place))
            if unknown := [target for target in common.target or () if target not in targets]:
                target = unknown[0]
                raise document.error((*place, "target"), f": `{target}` is not a target. {suggest(target, targets)}")
        except InputError as error:
            errors.append(error)
    if not any(name == defaults.SOURCE for name, *_ in parsed):
        parsed.insert(0, (defaults.SOURCE, EntryOptions(), registry.get(defaults.SOURCE).options(), (*within, "model")))
    entries: dict[str, Entry] = {}
    written = {common.id for _, common, _, _ in parsed}
    for name, common, options, where in parsed:
        identifier = common.id or unique_id(name, written | entries.keys())
        if identifier in entries:
            problem = f": `{identifier}` is already taken. Give each entry its own id."
            errors.append(document.error((*where, "id"), problem))
        needs = tuple(entries)[-1:] if common.needs is None else common.needs or tuple(entries)[:1]
        entries[identifier] = Entry(identifier, name, options, needs, common.target, where, common.timeout, common.cpus)
    return entries
