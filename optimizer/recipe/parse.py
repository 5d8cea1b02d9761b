"""The recipe's top level and its entries, checked as far as they can be on their own."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from optimizer.core.options import Names, Options
from optimizer.core.options.derived import options_for, to_settings
from optimizer.core.storage import remote
from optimizer.core.system.targets import AUTO, Target, automatic
from optimizer.data import SOURCES, DataSet
from optimizer.frameworks import hub
from optimizer.frameworks.model_files import ModelFiles
from optimizer.recipe import defaults, goal, registry
from optimizer.recipe.document import Document, Place, read
from optimizer.recipe.entries import Entry, unique_id
from optimizer.recipe.goal import Goal
from optimizer.recipe.secrets import variables_in
from optimizer.recipe.validation import validate
from optimizer.runtime import InputError, OptimizeError, plugins, suggest
from optimizer.runtime.engines import find_backend
from optimizer.runtime.errors import combine_errors
from optimizer.runtime.tasks import Task, task_named


def _check_identifier(text: str) -> str:
    if not re.fullmatch(r"\w[\w .+-]*", text):
        raise ValueError(f"`{text}` becomes part of a file name. Use letters, digits, `-`, `_` and `.`.")
    return text


Identifier = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_check_identifier)]


class RecipeOptions(Options):
    version: Literal[1] = 1
    """The recipe format. Default thresholds are fixed for a version."""
    name: Identifier | None = None
    """Names the output folder. The default is the recipe file's name."""
    model: str
    """An `.onnx`, `.pt2` or `.keras` file, `net.py:build`, `hf://org/name`, `timm://name`, or a Paddle, SavedModel or
    Hugging Face folder."""
    target: Any = "onnxruntime-cpu"
    """A backend, a list of backends, or a map of names to targets."""
    task: str | dict[str, Any] | None = None
    """What the model does: a task's name, or `{name: ..., ...}` with its settings. The default is to recognise it.
    `none` judges tensors alone."""
    data: dict[str, Any] | None = None
    """Data sets by name."""
    passes: list[Any] | None = None
    """Left out, the default pipeline for the target runs."""
    goal: dict[str, Any] | None = None
    """Search the targets' precisions, and publish one engine. `passes` then holds only what comes before or after."""
    store_samples: bool | None = None
    """Publish a batch of validation data for `optimize verify --run`, and show samples in the report. By default a
    release holds none, unless its gates are deferred."""


class TargetOptions(Options):
    backend: str | None = None
    """The default is the target's name."""
    gpu: str | None = None
    """Words that the GPU's name must have, such as `L4`."""
    device: int | None = Field(None, ge=0)
    """The GPU's index."""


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
class Recipe:
    document: Document
    name: str
    model: str
    targets: list[Target]
    data: dict[str, DataSet]
    entries: dict[str, Entry]
    store_samples: bool | None = None
    # The release in production, to gate against.
    baseline: Path | None = None
    # Where the model was fetched from.
    url: str | None = None
    # None if it is to be recognised.
    task: Task | None = None
    goal: Goal | None = None

    @property
    def folder(self) -> Path:
        return self.document.path.absolute().parent

    def place_of(self, step: str) -> Place | None:
        """Return where the options of the step with this id are written, or None if it was added for the user."""
        entry = self.entries.get(step.partition("@")[0])
        return entry.place if entry and entry.place != goal.PLACE else None

    def shown(self, key: str, value: str) -> str:
        """Return `value`, which was made from the top-level `key`, without what came from the environment."""
        written = self.document.written_at((key,))
        return value if written == self.document.root.get(key) else remote.without_credentials(str(written))


def read_recipe(path: Path, overrides: Mapping[str, Any] | None = None, only: Sequence[str] = ()) -> Recipe:
    return read_recipes([path], overrides or {}, only)[0]


def read_recipes(paths: Sequence[Path], overrides: Mapping[str, Any], only: Sequence[str]) -> list[Recipe]:
    """Read recipes, for the targets in `only` if it has any. An override must be a variable of at least one."""
    documents = [read(path, overrides) for path in paths]
    known = {name for document in documents for name in document.variables}
    if unknown := sorted(overrides.keys() - known):
        name = unknown[0]
        raise InputError(f"--set {name}: {' or '.join(map(str, paths))} has no such variable. {suggest(name, known)}")
    recipes: dict[str, Recipe] = {}
    for document in documents:
        with document.secrets.hidden_in_errors():
            recipe = _parse_recipe(document, only)
            if (other := recipes.setdefault(recipe.name, recipe)) is not recipe:
                raise document.error(("name",), f": {other.document.path} is also named `{recipe.name}`. Rename one.")
    return list(recipes.values())


def _parse_recipe(document: Document, only: Sequence[str]) -> Recipe:
    path = document.path
    top = validate(RecipeOptions, document.root, document, (), also=["vars"])
    named = _parse_targets(top.target, document)
    given = (named.get(name) or _parse_target(name, None, document, None) for name in only)
    targets = list(({target.name: target for target in given} or named).values())
    errors: list[OptimizeError] = []
    data = {}
    for name, spec in (top.data or {}).items():
        try:
            data[name] = _parse_data_set(name, spec, document)
        except InputError as error:
            errors.append(error)
    if not top.data:
        data["validation"] = _parse_data_set("validation", {"random": True}, document)
    if top.passes == []:
        raise document.error(("passes",), " is empty. List some, or leave it out for the default pipeline.")
    wanted = validate(Goal, top.goal or {}, document, ("goal",)) if "goal" in top.model_fields_set else None
    usual = [] if wanted else defaults.pipeline(targets, data)
    entries = _parse_entries(top.passes or usual, document, [*named, *plugins.names(plugins.BACKENDS)], errors)
    if errors:
        raise combine_errors(errors)
    try:
        url = remote.without_credentials(top.model) if remote.is_url(top.model) else None
        pinned = str(remote.localize(top.model)) if url else hub.pin_reference(top.model)
        model = ModelFiles(pinned, path.absolute().parent)
    except InputError as error:
        raise document.error(("model",), f": {error}") from error
    try:
        data = {name: data_set.with_model_defaults(model) for name, data_set in data.items()}
    except InputError as error:
        raise InputError(f"{document.line(('data',))}: {error}") from error
    for name, data_set in data.items():
        if variables_in([document.written_at(("data", name, kind)) for kind in SOURCES]):
            data_set.hide_file_name()
    task = None if top.task is None else _parse_task(top.task, document)
    if wanted:
        entries = goal.expand(wanted, entries, targets, data, document, task, model)
    name = top.name or path.stem
    store = top.store_samples
    return Recipe(document, name, model.reference, targets, data, entries, store, url=url, task=task, goal=wanted)


def _parse_task(spec: str | dict[str, Any], document: Document) -> Task:
    settings = {"name": spec} if isinstance(spec, str) else dict(spec)
    if "name" not in settings:
        raise document.error(("task",), " has settings and no `name`. Add it.")
    try:
        kind = task_named(str(settings.pop("name")).lower())
    except InputError as error:
        raise document.error(("task",), f": {error}") from error
    task: Task = to_settings(validate(options_for(kind, Options), settings, document, ("task",), also=["name"]))
    return task


def _parse_target(name: str, spec: Any, document: Document, place: Place | None) -> Target:
    options = validate(TargetOptions, {"backend": spec} if isinstance(spec, str) else spec or {}, document, place or ())
    backend = (options.backend or name).lower()
    backend, reason = automatic() if backend == AUTO else (backend, None)
    if (definition := find_backend(backend)) is None:
        problem = f": `{backend}` is not a backend. {suggest(backend, [*plugins.names(plugins.BACKENDS), AUTO])}"
        raise InputError(f"--target{problem}") if place is None else document.error(place, problem)
    if not definition.gpu and (options.gpu or options.device is not None):
        raise document.error(place or (), f": {backend} uses no GPU. Remove `gpu` and `device`.")
    validate(EntryOptions, {"id": name}, document, place or ())
    return Target(name if options.backend else backend, backend, options.gpu, options.device, reason)


def _parse_targets(spec: Any, document: Document) -> dict[str, Target]:
    if isinstance(spec, dict) and spec:
        found = [_parse_target(name, options, document, ("target", name)) for name, options in spec.items()]
    else:
        names = spec if isinstance(spec, list) else [spec]
        if not names or not all(isinstance(name, str) for name in names):
            raise document.error(("target",), " must be a backend, a list of backends, or a map of named targets.")
        found = [_parse_target(name, None, document, ("target",)) for name in names]
    return {target.name: target for target in found}


def _parse_data_set(name: str, spec: Any, document: Document) -> DataSet:
    place = ("data", name)
    kinds = [kind for kind in SOURCES if isinstance(spec, dict) and kind in spec]
    if len(kinds) != 1:
        known = {field for source in SOURCES.values() for field in source.option_fields()}
        odd = [key for key in spec if key not in known] if isinstance(spec, dict) else []
        if odd and not kinds:
            raise document.error((*place, odd[0]), f" is not a data source. {suggest(odd[0], SOURCES)}")
        raise document.error(place, f" needs exactly one source: {', '.join(f'`{kind}:`' for kind in SOURCES)}.")
    return validate(SOURCES[kinds[0]], spec, document, place).named(name)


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


def _parse_entries(
    items: list[Any], document: Document, targets: list[str], errors: list[OptimizeError]
) -> dict[str, Entry]:
    parsed: list[tuple[str, EntryOptions, Options, Place]] = []
    for index, item in enumerate(items):
        try:
            name, given = _split_entry(item, document, ("passes", index))
            place = ("passes", index, name)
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
        parsed.insert(0, (defaults.SOURCE, EntryOptions(), registry.get(defaults.SOURCE).options(), ("model",)))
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
