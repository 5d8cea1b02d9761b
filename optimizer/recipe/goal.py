"""`goal`: the entries that build a candidate in each precision for each target, and select one of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator

from calibration.precisions import FP8, FP16, FP32, INT4, INT8, PRECISIONS
from calibration.quantize.schemes import SCHEMES
from optimizer.backends.timing import Timing
from optimizer.core.options import AnyCase, Options, Share
from optimizer.core.system.targets import Target
from optimizer.data import DataSet
from optimizer.data.beir import Beir
from optimizer.data.images import Images
from optimizer.data.text import Text
from optimizer.evaluation.metrics import Metrics
from optimizer.frameworks import ExportOptions
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.generation import may_generate
from optimizer.recipe import registry
from optimizer.recipe.defaults import ACCURACY_GATE, SOURCE, can_calibrate, tunes_job
from optimizer.recipe.document import Document
from optimizer.recipe.entries import Entry, unique_id
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.embedding import Embedding

PLACE = ("goal",)
_DEFAULT_WITHIN = 0.01
# The id of the INT8 candidate that keeps a margin, which is built only if the first fails its gates.
_MIXED = "mixed"


class Goal(Options):
    within: Share | None = None
    """How far the task's score may fall. The default is 1%, unless there are `metrics`."""
    metrics: Metrics | None = None
    """Limits as in `parity`, to meet beside `within` or in its place."""
    minimize: Annotated[Literal["latency", "size"], AnyCase] = "latency"
    """What the published engine has least of."""
    maximize: Annotated[Literal["throughput"], AnyCase] | None = None
    """In place of `minimize`: the whole job's items a second. Candidates are then also tried with `fold`."""
    timing: Timing = "device"
    """On GPUs: whether latency leaves out the copies, or is that of a whole call from NumPy arrays."""
    batch_size: PositiveInt | None = None
    """The batch that engines are built and timed for. The default is the data's."""
    time_limit: PositiveFloat = 600
    """Seconds for all the searches for layers to leave in float. Building and validating come on top."""

    @field_validator("within", mode="before")
    @classmethod
    def _is_a_share(cls, value: Any) -> Any:
        if isinstance(value, int | float) and value >= 1:
            raise ValueError(f"{value} would allow any engine. Write `{value}%` for that many points.")
        return value

    @model_validator(mode="after")
    def _check_one_aim(self) -> Self:
        if self.maximize and (others := sorted(self.model_fields_set & {"minimize", "timing"})):
            raise ValueError(f"`{others[0]}` does not go with `maximize`, which times the whole job. Remove one.")
        return self

    @property
    def drop(self) -> float | None:
        return _DEFAULT_WITHIN if self.within is None and not self.metrics else self.within

    @property
    def nearest_drop(self) -> float:
        """What stands in for its `metrics` where they cannot be measured: `within`, or else their least drop."""
        if self.drop is not None:
            return self.drop
        assert self.metrics is not None
        return min([1, *(limit.thresholds().get("max_drop", _DEFAULT_WITHIN) for _, limit in self.metrics.each())])


@dataclass
class _EntryBuilder:
    entries: dict[str, Entry]
    # The ids that the recipe's own entries have.
    taken: set[str]

    def add(self, name: str, needs: Sequence[str], *, id: str = "", only: Sequence[str] = (), **options: Any) -> str:
        id = unique_id(id or name, self.taken | self.entries.keys())
        given = registry.get(name).options(**{key: value for key, value in options.items() if value is not None})
        self.entries[id] = Entry(id, name, given, tuple(needs), tuple(only) or None, PLACE)
        return id

    def follow(self, entry: Entry, need: str | None) -> str:
        self.entries[entry.id] = replace(entry, needs=(need,) if need else ())
        return entry.id


def _add_trunk(goal: Goal, written: list[Entry], builder: _EntryBuilder, *, calibrated: bool) -> str:
    """Add the entries that all candidates share, written or usual, and return the id of the last."""
    names = [entry.name for entry in written]
    source = written[names.index(SOURCE)]
    last = builder.follow(source, None)
    if "simplify" not in names:
        last = builder.add("simplify", [last])
    rest = [entry for entry in written if entry is not source]
    while rest and rest[0].name == "simplify":
        last = builder.follow(rest.pop(0), last)
    if "shapes" not in names:
        last = builder.add("shapes", [last], batch_size=goal.batch_size)
    for entry in rest:
        last = builder.follow(entry, last)
    return builder.add("calibrate", [last]) if calibrated and "calibrate" not in names else last


def _search_options(goal: Goal, data: DataSet) -> dict[str, Any]:
    """Return the options of a search on `data`. The default gates stand in for metrics that it has no labels for."""
    if goal.metrics is None:
        return {"within": goal.drop}
    measurable = goal.metrics.measurable(data)
    return {"budget": measurable, "within": goal.drop if measurable == goal.metrics else goal.nearest_drop}


def _may_fold(written: Iterable[Entry], data: DataSet, task: Task | None, model: ModelFiles) -> bool:
    """Whether an engine might take over some of the job: normalising images, or pooling a text's tokens."""
    if any(entry.name == "fold" or entry.traits.package_format == "deepstream" for entry in written):
        return False
    has_head = model.modules or "For" in str(model.settings("config.json").get("architectures"))
    return isinstance(data, Images) or (
        isinstance(data, Text | Beir) and isinstance(task, Embedding | None) and not has_head
    )


def _generates(written: Iterable[Entry], data: Mapping[str, DataSet], task: Task | None, model: ModelFiles) -> bool:
    options = next(entry.options for entry in written if isinstance(entry.options, ExportOptions))
    wanted = task.generates if task else any(each.raw for each in data.values())
    return bool(options.args.get("use_cache", wanted)) and may_generate(model, options)


def _add_candidates(
    goal: Goal,
    trunk: str,
    fold: str | None,
    targets: Sequence[Target],
    data: Mapping[str, DataSet],
    builder: _EntryBuilder,
    *,
    timed: bool,
    generates: bool,
) -> list[str]:
    """Add each candidate's entries, and return the ids of their engines, the most exact first."""
    folded: dict[str, str] = {}
    graph_readers = [target.name for target in targets if target.definition.reads_onnx]

    def gated(name: str, needs: Sequence[str], only: Sequence[str], *, exact: bool) -> str:
        built = builder.add("build", needs, id=f"{name}-engine", only=only, max_float=1)
        last = builder.add(ACCURACY_GATE, [built], id=f"{name}-parity", within=goal.drop, metrics=goal.metrics)
        if timed and tunes_job(data):
            last = builder.add("tune", [last], id=f"{name}-tune", batch_size=goal.batch_size)
        if timed:
            builder.add("benchmark", [last], id=f"{name}-benchmark", baseline=not exact, timing=goal.timing)
        return built

    def engine(name: str, model: str, *, exact: bool = False) -> str:
        built = gated(name, [model], (), exact=exact)
        if fold and graph_readers:
            folded[built] = gated(f"{name}-folded", [model, fold], graph_readers, exact=exact)
        return built

    engines = [engine(FP32.name, trunk, exact=True)]
    # A CPU computes FP16 in FP32, so that it is only smaller there.
    if half := [t.name for t in targets if FP16.name in t.definition.precisions or goal.minimize == "size"]:
        engines.append(engine(FP16.name, builder.add(FP16.name, [trunk], only=half)))
    targets = [target for target in targets if target.definition.reads_onnx]
    if targets and can_calibrate(data):
        names = [target.name for target in targets]
        search = _search_options(goal, data.get("tuning", data["calibration"]))
        search["time_limit"] = goal.time_limit / (2 * len(targets))
        int8: dict[str, Any] = search | {"autotune": goal.minimize != "size"}
        first = engine(INT8.name, builder.add(INT8.name, [trunk], only=names, margin="lenient", **int8))
        mixed = builder.add(INT8.name, [trunk], id=_MIXED, only=names, **int8)
        builder.entries[mixed] = replace(builder.entries[mixed], instead_of=first)
        if able := [target.name for target in targets if not target.lacks_fp8]:
            engines.append(engine(FP8.name, builder.add(FP8.name, [trunk], only=able, margin="lenient", **search)))
        engines += [engine(_MIXED, mixed), first]
        # Weights in 4 bits are faster only where one token at a time is multiplied by them.
        worth_it = goal.minimize == "size" or generates
        if worth_it and (able := [target.name for target in targets if SCHEMES[target.definition.scheme].blocks]):
            narrow = builder.add(INT4.name, [trunk], only=able, purpose=goal.minimize, margin="lenient", **search)
            engines.append(engine(INT4.name, narrow))
    return [name for plain in engines for name in (plain, folded.get(plain)) if name]


def expand(
    goal: Goal,
    written: Mapping[str, Entry],
    targets: Sequence[Target],
    data: Mapping[str, DataSet],
    document: Document,
    task: Task | None,
    model: ModelFiles,
    stage: int | None,
) -> dict[str, Entry]:
    """Return all the entries. `written` ones that take an engine follow the selection, and the others come first.

    The candidates of a `stage` are timed together with the other stages', and not here.
    """
    for previous, entry in zip([(), *((name,) for name in written)], written.values(), strict=False):
        if entry.name in PRECISIONS or "engine" in entry.definition.gives:
            raise document.error(entry.place, " is for `goal` to decide. Remove one of them.")
        if entry.needs != previous or entry.only:
            raise document.error(entry.place, " cannot have `needs` or `target` beside `goal`, which has one chain.")
    if goal.maximize and not tunes_job(data):
        raise document.error((*PLACE, "maximize"), " times raw items. Validate on images, audio or text, or remove it.")
    builder = _EntryBuilder({}, set(written))
    after = [entry for entry in written.values() if "engine" in entry.definition.takes]
    before = [entry for entry in written.values() if entry not in after]
    trunk = _add_trunk(goal, before, builder, calibrated=can_calibrate(data))
    folds = goal.maximize and stage is None and _may_fold(written.values(), data["validation"], task, model)
    fold = builder.add("fold", [trunk], preprocess="auto", postprocess="auto") if folds else None
    generates = _generates(written.values(), data, task, model)
    candidates = _add_candidates(goal, trunk, fold, targets, data, builder, timed=stage is None, generates=generates)
    aim = {"maximize"} if goal.maximize else {"minimize", "batch_size", "timing"}
    last = builder.add("select", candidates, **goal.model_dump(include=aim))
    if stage == 0 and not any(entry.name == "benchmark" for entry in after):
        last = builder.add("benchmark", [last], baseline=False, timing=goal.timing)
    for entry in after:
        last = builder.follow(entry, last)
    return builder.entries
