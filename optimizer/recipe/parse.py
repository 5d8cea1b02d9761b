"""The recipe's top level and its entries, checked as far as they can be on their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

from pydantic import Field

from optimizer.core.options import Options
from optimizer.core.options.derived import options_for, to_settings
from optimizer.core.storage import remote
from optimizer.core.system.targets import AUTO, Target, automatic
from optimizer.data import SOURCES, DataSet
from optimizer.data.preprocessing import ImageOptions
from optimizer.frameworks import hub
from optimizer.frameworks.model_files import ModelFiles
from optimizer.recipe import defaults, goal, stages
from optimizer.recipe.document import Document, Place, read
from optimizer.recipe.entries import Entry, EntryOptions, Identifier, parse_entries
from optimizer.recipe.goal import Goal
from optimizer.recipe.secrets import variables_in
from optimizer.recipe.stages import StageOptions, StageRole
from optimizer.recipe.validation import validate
from optimizer.runtime import InputError, OptimizeError, plugins, suggest
from optimizer.runtime.engines import find_backend
from optimizer.runtime.errors import combine_errors
from optimizer.runtime.tasks import Task, task_named


class RecipeOptions(Options):
    version: Literal[1] = 1
    """The recipe format. Default thresholds are fixed for a version."""
    name: Identifier | None = None
    """Names the output folder. The default is the recipe file's name."""
    model: str | None = None
    """An `.onnx`, `.pt2` or `.keras` file, `net.py:build`, `hf://org/name`, `timm://name`, or a Paddle, SavedModel or
    Hugging Face folder."""
    stages: list[dict[str, Any]] | None = None
    """In place of `model` and `task`: a model that finds things in an image, and others that run on its crops."""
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


class Stage(NamedTuple):
    role: StageRole
    # As if its model were the only one.
    recipe: "Recipe"
    # The whole recipe's name for each of its data sets.
    data_names: dict[str, str]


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
    # With `stages`, `data` and `entries` have each one's under its name, and these entries are the recipe's own.
    stages: list[Stage] = field(default_factory=list)
    shared_entries: list[Entry] = field(default_factory=list)
    # Where its `model` and its `task` are written.
    place: Place = ()

    @property
    def folder(self) -> Path:
        return self.document.path.absolute().parent

    def place_of(self, step: str) -> Place | None:
        """Return where the options of the step with this id are written, or None if it was added for the user."""
        entry = self.entries.get(step.partition("@")[0])
        return entry.place if entry and entry.place != goal.PLACE else None

    def shown(self, key: str, value: str) -> str:
        """Return `value`, which was made from its `key`, without what came from the environment."""
        written = self.document.written_at((*self.place, key))
        block = reduce(getitem, self.place, cast("Any", self.document.root))
        return value if written == block.get(key) else remote.without_credentials(str(written))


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
    usual = [] if wanted else defaults.pipeline(targets, data, staged=top.stages is not None)
    known = [*named, *plugins.names(plugins.BACKENDS)]
    entries = parse_entries(top.passes or usual, document, known, errors)
    if errors:
        raise combine_errors(errors)
    for name, data_set in data.items():
        if variables_in([document.written_at(("data", name, kind)) for kind in SOURCES]):
            data_set.hide_file_name()
    recipe = Recipe(document, top.name or path.stem, "", targets, data, entries, top.store_samples, goal=wanted)
    if top.stages is None:
        if top.model is None:
            raise document.error(("model",), " is required.")
        return _with_model(recipe, top.model, top.task)
    if stray := sorted(top.model_fields_set & {"model", "task"}):
        raise document.error((stray[0],), " is each stage's own. Move it into one of `stages`.")
    return _with_stages(recipe, top.stages, known)


def _with_model(recipe: Recipe, written: str, spec: Any, stage: int | None = None) -> Recipe:
    """Return the recipe with its model and its task, and with the data and the entries as those complete them."""
    document = recipe.document
    try:
        url = remote.without_credentials(written) if remote.is_url(written) else None
        model = ModelFiles(str(remote.localize(written)) if url else hub.pin_reference(written), recipe.folder)
    except InputError as error:
        raise document.error((*recipe.place, "model"), f": {error}") from error
    task = None if spec is None else _parse_task(spec, document, (*recipe.place, "task"))
    try:
        data = {
            name: own.for_task(task.name if task else "").with_model_defaults(model)
            for name, own in recipe.data.items()
        }
    except InputError as error:
        raise InputError(f"{document.line(('data',))}: {error}") from error
    entries = recipe.entries
    if recipe.goal:
        entries = goal.expand(recipe.goal, entries, recipe.targets, data, document, task, model, stage)
    return replace(recipe, model=model.reference, data=data, entries=entries, url=url, task=task)


def _parse_stage(spec: dict[str, Any], document: Document, place: Place) -> tuple[StageOptions, ImageOptions]:
    keys = {key: value for key, value in spec.items() if key in ImageOptions.model_fields}
    if keys and place[-1] == 0:
        raise document.error((*place, next(iter(keys))), ": the first stage reads the data's images. Write it there.")
    own = validate(
        StageOptions, {k: v for k, v in spec.items() if k not in keys}, document, place, ImageOptions.model_fields
    )
    return own, validate(ImageOptions, keys, document, place)


def _with_stages(recipe: Recipe, specs: list[dict[str, Any]], targets: list[str]) -> Recipe:
    document, found, errors = recipe.document, list[Stage](), list[OptimizeError]()
    parsed = [_parse_stage(spec, document, ("stages", number)) for number, spec in enumerate(specs)]
    roles = [
        StageRole(own.name, tuple(own.only), own.labelled, later=number > 0) for number, (own, _) in enumerate(parsed)
    ]
    stages.check_roles(roles, document)
    whole = stages.whole_images(recipe.data, document)
    for number, (role, (own, preprocessing)) in enumerate(zip(roles, parsed, strict=True)):
        place = "stages", number
        entries = parse_entries(own.passes, document, targets, errors, place) if own.passes else recipe.entries
        if errors:
            raise combine_errors(errors)
        data, names = stages.data_for(whole, roles, number, preprocessing)
        entries = stages.entries_for(entries, document, first=not number, shared=not own.passes)
        aim = recipe.goal and stages.goal_for(recipe.goal, first=not number)
        alone = replace(recipe, data=data, entries=entries, goal=aim, place=place)
        found.append(Stage(role, _with_model(alone, own.model, own.task, number), names))
    return replace(
        recipe,
        model=found[0].recipe.model,
        data=whole | {names[name]: own.data[name] for _, own, names in found for name in names},
        entries={f"{role.name}.{id}": entry for role, own, _ in found for id, entry in own.entries.items()},
        stages=found,
        shared_entries=list(recipe.entries.values()),
    )


def _parse_task(spec: str | dict[str, Any], document: Document, place: Place) -> Task:
    settings = {"name": spec} if isinstance(spec, str) else dict(spec)
    if "name" not in settings:
        raise document.error(place, " has settings and no `name`. Add it.")
    try:
        kind = task_named(str(settings.pop("name")).lower())
    except InputError as error:
        raise document.error(place, f": {error}") from error
    task: Task = to_settings(validate(options_for(kind, Options), settings, document, place, also=["name"]))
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
