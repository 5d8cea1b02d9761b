"""What `manifest.json` holds. Later releases may add keys under one schema version, and never take any away."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from optimizer.backends.description import EngineDescription, LayerTable
from optimizer.backends.timing import Benchmark, LayerTime
from optimizer.core.storage.records import Digest, Record
from optimizer.recipe.document import format_place
from optimizer.runtime.job import JobSettings

Status = Literal["validated", "unvalidated", "failed"]
RelativePath = Annotated[str, Field(description="Relative to the folder.")]
Interval = Annotated[tuple[float | None, float | None], Field(description="An unbounded end is null.")]


class GateEntry(Record):
    """One value held against its threshold. A gate may add details of its own."""

    name: str
    step: str
    value: float | None
    bound: Literal["min", "max"]
    threshold: float | None
    passed: bool
    message: str = ""
    metric: str | None = None
    interval: Interval | None = None
    confidence: float | None = None
    judged_on: Literal["value", "bound"] = "value"
    # The worst slice, which the value is of.
    slice: str | None = None
    samples: int | None = None
    # For a limit on the drop: the original model's value, and how far below it this one is.
    reference: float | None = None
    drop: float | None = None
    drop_interval: Interval | None = None

    @property
    def judges_accuracy(self) -> bool:
        return self.metric is not None or self.name == "finite"

    @property
    def may_blame_layers(self) -> bool:
        """Whether, if it fails, the layers' precision may be the cause."""
        return self.judges_accuracy and "cause" not in (self.model_extra or {})


class DeferredGate(Record):
    """A gate that is packed into the release, for `optimize verify --run`."""

    step: str
    pass_name: str = Field(alias="pass")
    options: dict[str, Any]
    inputs: dict[str, RelativePath]


class Host(Record):
    python: str
    platform: str
    packages: dict[str, str | None]
    device: dict[str, Any]
    driver: dict[str, Any] | None


class Environment(Host):
    git_commit: str | None


class _Outcome(Record):
    """Which engine this is, and what became of it. As a base of its own, it comes first in the JSON."""

    id: str
    target: str | None
    status: Status
    # None for an engine that was not published.
    path: RelativePath | None
    gates: list[GateEntry]


class Measurements(Record):
    """What gates found out about an engine."""

    metrics: dict[str, int | float | None] = {}
    # How many results of each class it gave on the gate's data, or with labels, how many right ones.
    classes: dict[str, int] | None = None
    # The samples whose outputs changed most. Without `store_samples`, all but `index` and `error` is null.
    changed: list[dict[str, Any]] = []
    benchmark: Benchmark | None = None
    # How `predict` runs it, as `tune` chose. Without these, it goes by the device.
    job: JobSettings | None = None
    # In the order in which they run.
    profile: list[LayerTime] = []
    # The engine in production, as it was measured beside this one.
    baseline: dict[str, Any] | None = None


class LaterStage(Record):
    """One of `stages` after the first, and the id of the engine that runs it."""

    name: str
    engine: str
    # The first stage's classes that it runs on, if not all.
    only: list[str] = []


class EngineEntry(Measurements, EngineDescription, _Outcome):
    """An engine with its verdicts and its files."""

    model_config = ConfigDict(validate_assignment=True)

    files: dict[RelativePath, Digest] = {}
    samples: RelativePath | None = None
    trace: RelativePath | None = None
    # The folder of its task and preprocessing.
    task: RelativePath | None = None
    # The one of `stages` that it runs. The first stage's engine lists the later ones, and has the gates on them all.
    stage: str | None = None
    stages: list[LaterStage] = []
    # Why it was chosen or passed over.
    selection: str | None = None
    deferred: list[DeferredGate] = []
    validated_on: Host | None = None


class UnbuiltEntry(_Outcome):
    """A candidate of a selection that came to no engine."""

    selection: str


# The fields of an engine's entry that a verdict may set.
MEASURED = frozenset([*Measurements.model_fields, *LayerTable.model_fields])


class StepEntry(Record):
    id: str
    pass_name: str = Field(alias="pass")
    target: str | None
    status: Literal["ran", "cached", "failed", "skipped"]
    key: Digest | None
    seconds: float
    needs: list[str]
    options: dict[str, Any]
    inputs: dict[str, Digest | None]
    outputs: dict[str, Digest]
    tools: dict[str, str | None]
    device: str | None
    notes: dict[str, Any]
    passed: bool | None = None
    # Why it was skipped.
    reason: str | None = None
    error: str | None = None


class RecipeEntry(Record):
    name: str
    version: int
    sha256: Digest


class SourceEntry(Record):
    """The trained model, with the notes of the step that read it."""

    model: str
    sha256: Digest | None
    revision: str | None = None
    relative_error: float | None = None


class TaskEntry(Record):
    """What the model does, with the task's own settings."""

    name: str
    # Its `kind`, and that kind's settings.
    preprocessing: dict[str, Any]
    # Whether the gates ran from raw items through `preprocessing`, and not from arrays.
    raw: bool = True
    # All that the task may be, where that was not sure.
    choices: list[str] = []
    # In an earlier release's manifest: the settings of `preprocessing` that nobody had confirmed.
    guessed: list[str] = []


class FidelityEntry(Record):
    """Who judged that the FP32 release does the model's own job."""

    # A library, or `labels`. None if nobody could.
    judge: str | None
    version: str | None = None
    # On how many items the library agreed, for `preprocessing` and for `results`.
    stages: dict[str, int] = {}
    # Why no library judged.
    reason: str | None = None
    # The score on the labels, if they could judge: its `metric`, `value`, `chance` and `samples`.
    labels: dict[str, Any] | None = None
    # Keys of the model's files that are not obeyed, and that the library showed to change nothing.
    harmless: list[str] = []


class StageEntry(Record):
    """What the manifest's own keys of these names say of the first stage."""

    name: str
    source: SourceEntry
    task: TaskEntry | None = None
    fidelity: FidelityEntry | None = None


class TargetEntry(Record):
    name: str
    backend: str
    # Why `auto` chose it.
    reason: str | None = None


class DataEntry(Record):
    sha256: Digest | None
    random: bool
    options: dict[str, Any]


class PackageEntry(Record):
    id: str
    engine: str
    format: str
    path: RelativePath
    # The runtime and version that its engine was built with.
    requires: str | None = None
    # The release of the server that it was checked against.
    server: str | None = None


class Encryption(Record):
    """Of the files under `engines`, `samples` and `deferred`. Their digests are those of the encrypted bytes."""

    cipher: Literal["AES-256-GCM"]
    # Tells keys apart, and says nothing of the key itself.
    key_id: str


class Manifest(Record):
    """One run of a recipe: what went in, what was done, and what came out."""

    model_config = ConfigDict(title="optimize manifest")

    schema_version: Literal[1]
    status: Status
    created: str = Field(json_schema_extra={"format": "date-time"})
    recipe: RecipeEntry
    source: SourceEntry
    task: TaskEntry | None = None
    fidelity: FidelityEntry | None = None
    stages: list[StageEntry] = []
    targets: list[TargetEntry]
    data: dict[str, DataEntry]
    environment: Environment
    steps: list[StepEntry] = Field(min_length=1)
    engines: list[EngineEntry]
    rejected: list[EngineEntry | UnbuiltEntry] = Field(description="The candidates that a selection passed over.")
    packages: list[PackageEntry]
    encryption: Encryption | None = None
    warnings: list[str]
    errors: list[str]
    files: dict[str, Digest] = Field(
        description="Every file of the folder but the manifest, its signatures and an OCI layout."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        earlier: set[str] = set()
        for number, step in enumerate(self.steps):
            if not earlier.issuperset(step.needs):
                raise ValueError(f"steps[{number}].needs names a step that does not come before it")
            earlier.add(step.id)
        return self

    @property
    def all_engines(self) -> list[EngineEntry]:
        return self.engines + [entry for entry in self.rejected if isinstance(entry, EngineEntry)]


def unset(record: Record, name: str) -> None:
    """Give an optional field its default again, and leave it out of the record's JSON."""
    setattr(record, name, type(record).model_fields[name].get_default())
    record.model_fields_set.discard(name)


def first_problem(error: ValidationError) -> str:
    """Return the first field that a record refused and why, as in `engines[0].settings is missing`."""
    problem = error.errors()[0]
    place = format_place(problem["loc"])
    if problem["type"] == "missing":
        return f"{place} is missing"
    cause = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {cause}" if place else cause


def json_schema() -> dict[str, Any]:
    schema = Manifest.model_json_schema()
    # A tensor has these in memory only.
    for name in ("accepted", "pixels"):
        del schema["$defs"]["Tensor"]["properties"][name]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
