"""How to write a pass.

A pass is a function from options and input folders to output folders. It knows nothing of caching, processes or the
terminal. Describe it with a `Pass`, and register that under the entry-point group `optimizer.passes`:

    class StampOptions(Options):
        team: str

    def run(options: StampOptions, context: Context) -> None:
        model = context.load_model()
        model.metadata_props["team"] = options.team
        context.give_model(model)

    PASS = Pass(StampOptions, run, takes=("model",), gives=("model",))

Each entry of a recipe becomes a step, which goes through these functions in order. Only `run` is required.

    prepare(options, Setting) -> Uses       while planning: the data, files, tools and device that the step needs
    check(options, model, data)             before any long step: refuse what cannot work
    run(options, Context)                   in a worker process, unless the cache has the result
    judge(options, artifacts) -> Verdict    for a gate, in a worker too: hold what `run` measured against the thresholds

Steps hand each other `Artifact`s, which are folders. Each has a kind:

    model       `model.onnx`, described by a `ModelDescription`
    original    the model as it was exported
    fp32        the model before any pass pruned it or lowered its precision
    task        the model's task and preprocessing, in `Artifact.processor`. Take it with `Setting.task_step`
    fold        what `build` is to add before and after the model. An engine's `folded` says what it has added
    profiles    the shapes to build for, in `Context.profiles`
    statistics  what `calibrate` measured
    engine      the runtime's own files, described by an `EngineDescription`
    job         how `predict` runs an engine, in `Artifact.job`, with that engine's `processor`
    gate        a gate's measurements
    package     files to publish beside an engine

Import heavy libraries inside `run`, since planning imports every pass of the recipe. To stop with a message, raise
`optimizer.InputError`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, cast

from typing_extensions import TypeVar

from optimizer.backends import Builder, BuildOptions, BuildRequest, Built, Inspection, TritonSettings
from optimizer.backends.description import EngineDescription
from optimizer.backends.engine import BuiltEngine
from optimizer.core.options import InputPath, Names, Number, Options, Share
from optimizer.core.options.implied import ForData, Implied
from optimizer.core.tensors.description import Interface, ModelDescription, describe_model
from optimizer.evaluation.verdicts import Gate, Verdict
from optimizer.runtime import Feed, InputError, Tensor, suggest
from optimizer.runtime.files import META
from optimizer.runtime.job import JobSettings
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import Profile
from optimizer.runtime.tasks import Task

if TYPE_CHECKING:
    import onnx_ir as ir

    from optimizer.core.system.targets import Target
    from optimizer.data import DataSet

__all__ = ["Artifact", "Context", "Gate", "Implied", "ModelDescription", "Pass", "Setting", "Traits", "Uses", "Verdict"]
__all__ += ["InputPath", "Names", "Number", "Options", "Share"]
# For a backend's builder.
__all__ += ["BuildOptions", "BuildRequest", "Builder", "Built", "BuiltEngine", "EngineDescription", "Inspection"]
__all__ += ["TritonSettings"]

T = TypeVar("T", bound=Options)
Facts = TypeVar("Facts", default=Mapping[str, Any])

# In a model: its graph.
MODEL = "model.onnx"
# In the original model, if a target compiles PyTorch: its `torch.export` program.
PROGRAM = "program.pt2"
# In statistics: their file.
STATISTICS = "statistics.npz"
# In a gate's output: a batch, and then the engine's outputs for it, which `optimize verify --run` replays. The first
# is of the user's data, and is published only under `store_samples`.
SAMPLES, MADE_UP = "samples.arrays", "made-up.arrays"
# In a gate's output: a Chrome trace, which is published beside the engine.
TRACE = "trace.json"


def job_name(engine: str) -> str:
    return f"job:{engine}"


def stage_input(kind: str, stage: str) -> str:
    """Return the name under which a step that runs several `stages` takes one's artifact."""
    return f"{kind} of {stage}"


@dataclass(frozen=True)
class Pass(Generic[T]):
    """What a pass takes, gives and does."""

    # The keys of its entry in a recipe. A field's docstring describes it in `optimize schema`.
    options: type[T]
    run: Callable[[T, Context[Any]], None]
    # Kinds of artifact. Each comes from the nearest earlier entry that gives it.
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    # Taken if an earlier entry gives them.
    may_take: tuple[str, ...] = ()
    # Part of the key, beside the code of the pass's package. See `lasting`.
    version: int = 1
    # Other distributions whose versions the result depends on.
    tools: tuple[str, ...] = ()
    # There is a step for each target, which it finds in `Context.target`.
    per_target: bool = False
    # Takes every engine among its `needs` that passed its gates, across targets, and the "job" of each that has one.
    gathers: bool = False
    # Runs only once its engine has passed its gates.
    awaits_gates: bool = False
    # Lets a cluster divide the step: joins what `run` gave for each `Context.shard` into what one run would have.
    merge: Callable[[T, Context[Any]], None] | None = None
    # Completes the options from those of the engine's `parity` entry.
    inherit: Callable[[T, Any], T] | None = None
    # Says what the step needs besides its inputs.
    prepare: Callable[[T, Setting], Uses] | None = None
    # Raises InputError before any long step. It gets the source model's `meta` and the data sets.
    check: Callable[[T, Mapping[str, Any], Mapping[str, DataSet]], None] | None = None
    # A gate gives "gate", and judges it here. It gets that and the nearest artifact of every other kind.
    judge: Callable[[T, Mapping[str, Artifact]], Verdict] | None = None
    # For `optimize diagnose`: lines on what costs this step accuracy. It gets the data set "diagnosis".
    diagnose: Callable[[T, Context[Any]], list[str]] | None = None
    # Options that `run` does not read, thresholds above all. They stay out of the key, so changing one runs nothing.
    unkeyed: tuple[str, ...] = ()
    # The gate needs only its options and inputs, so `optimize verify --run` can run it on another host.
    replayable: bool = False
    # It runs users' code or measures memory, so it gets a process that no other step has used or will.
    isolated: bool = False
    # Only other passes add it, through `Uses.implied`.
    internal: bool = False
    # Its results outlive changes to its code, though not to how its data is decoded. Raise `version` when the same
    # inputs would give another result.
    lasting: bool = False
    # The model that it gives computes what its input did, rounding aside, so it need not be calibrated again.
    keeps_statistics: bool = False
    # Says what an entry's options mean for the other steps of its recipe.
    traits: Callable[[T], Traits] | None = None


@dataclass(frozen=True)
class Traits:
    """What `traits` returns. Other passes find the sum of all entries' in their `Setting`."""

    # The data set that it judges accuracy on, which no search may then tune on.
    gated_data: str | None = None
    # It is written in terms of the model's tensors, and not of a task's results.
    reads_tensors: bool = False
    # It states the inputs' shapes, so no task may guess at the size of images.
    sets_shapes: bool = False
    # Of the package that it gives.
    package_format: str | None = None


@dataclass(frozen=True)
class Artifact:
    """A folder that a step wrote, named by its content. It must not be changed."""

    folder: Path
    digest: str

    @cached_property
    def meta(self) -> dict[str, Any]:
        """What its step passed to `Context.describe`."""
        path = self.folder / META
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    @property
    def inputs(self) -> list[Tensor]:
        """Of a model or an engine. `DataSet.batches` takes these."""
        return Interface.model_validate({"outputs": []} | self.meta).signature

    @cached_property
    def model(self) -> ModelDescription:
        """A model's `meta`, typed."""
        return ModelDescription.model_validate(self.meta)

    @cached_property
    def engine(self) -> BuiltEngine:
        """An engine's `description`, which is its `meta` typed, its main file's `path`, and all of its `files`."""
        return BuiltEngine.at(self.folder, self.meta)

    @cached_property
    def processor(self) -> Processor:
        """Of a task: the `task`, which decodes outputs, and the `preprocessor`, which makes inputs."""
        return Processor.load(self.folder)

    @property
    def job(self) -> JobSettings | None:
        """Of a job: what `tune` chose. None after a selection whose engine was not tuned."""
        return JobSettings.from_json(self.meta["job"]) if "job" in self.meta else None


@dataclass
class Context(Generic[Facts]):
    """What `run` gets: one step's inputs, and the place for its outputs."""

    # By kind. A pass that gathers engines gets each under its id, and its job under `job_name` of that.
    inputs: Mapping[str, Artifact]
    workspace: Path
    # What `Uses.data` asked for, by role.
    data: Mapping[str, DataSet] = field(default_factory=dict)
    target: Target | None = None
    # `Uses.facts`, as `prepare` gave it. Annotate with `Context[YourRecord]` to have it type-checked.
    facts: Facts = field(default_factory=cast("Callable[[], Facts]", dict))
    # The recipe's folder.
    folder: Path = Path()
    # Outlives the step, for what only saves time, such as a timing cache. It is not part of the key.
    hints: Path | None = None
    # For a pass that can merge: which of how many shards this is, and when merging, each shard's workspace.
    shard: tuple[int, int] = (0, 1)
    parts: Sequence[Path] = ()

    # The pass sets the rest. JSON values for the step's entry in the manifest:
    notes: dict[str, Any] = field(default_factory=dict)
    # What the user should be told, also when the result comes from the cache.
    warnings: list[str] = field(default_factory=list)
    # Files and folder listings that it read besides those in its options. They become part of the key.
    discovered: set[Path] = field(default_factory=set)
    # Outputs that are an input unchanged: kind to the input's name.
    unchanged: dict[str, str] = field(default_factory=dict)
    # False if the result depends on more than the key covers, as that of users' code may. The step then always runs.
    reusable: bool = True
    # Why a search found nothing to give. The step fails as a gate does, and that outcome is cached as any other.
    missed: str | None = None

    @property
    def profiles(self) -> list[Profile]:
        """Each maps an input to its `min`, `opt` and `max`. Empty unless the step takes "profiles"."""
        return list(self.inputs["profiles"].meta["profiles"]) if "profiles" in self.inputs else []

    @property
    def task(self) -> Artifact:
        """The one that ships with the input engine. The step must take "task", and may take "fold"."""
        return self.inputs["fold" if self.inputs["engine"].engine.description.folded else "task"]

    @property
    def processor(self) -> Processor:
        return self.task.processor

    @property
    def job(self) -> JobSettings:
        """The settings that `predict` runs the input engine under. The step may take "job"."""
        return ("job" in self.inputs and self.inputs["job"].job) or self.inputs["engine"].engine.untuned_job

    def load_model(self, kind: str = "model") -> ir.Model:
        """Return an input's graph, which the pass may change."""
        from calibration.graphs import graph

        return graph.load(self.inputs[kind].folder / MODEL)

    @contextmanager
    def open_engine(self, name: str = "engine") -> Iterator[Callable[[Feed], Feed]]:
        """Yield a function that runs an input engine, from name-to-array dicts to the same, on any batch.

        The step's `prepare` should return `Setting.engine_uses`, so that its key covers the runtime and the device.
        """
        engine = self.inputs[name].engine
        with closing(engine.load()) as runner:
            yield engine.batched_runner(runner)

    def output(self, kind: str) -> Path:
        """Return the folder in which to write the output of this kind."""
        folder = self.workspace / kind
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def describe(self, kind: str, **meta: Any) -> None:
        """Store JSON values with the output of this kind. They become its `Artifact.meta`."""
        (self.output(kind) / META).write_text(json.dumps(meta, sort_keys=True, allow_nan=False), encoding="utf-8")

    def give_model(self, model: ir.Model, **meta: Any) -> None:
        """Normalise `model` in place and save it as this step's model. `meta` is laid over the input model's."""
        from calibration.graphs import graph

        graph.save(graph.normalize(model), self.output("model") / MODEL)
        inherited = self.inputs["model"].meta if "model" in self.inputs else {}
        self.describe("model", **(inherited | meta | describe_model(model)))

    def give_fp32(self) -> None:
        """For a pass that keeps precision: its model is the one to time against, unless that was lowered or pruned."""
        self.unchanged["fp32"] = "fp32" if self.inputs["model"].meta.keys() & {"precision", "pruned"} else "model"


@dataclass(frozen=True)
class Setting:
    """What `prepare` gets: where an entry stands in its recipe."""

    # The recipe's folder, its `model`, its data sets by name, and its targets.
    folder: Path
    model: str
    data: Mapping[str, DataSet]
    targets: Sequence[Target]
    # This step's own, if it has one.
    target: Target | None
    # The options of the nearest entry that gives each kind.
    upstream: Mapping[str, Any]
    # Whether the gates of this step's engine are deferred.
    deferred: bool = False
    # The data sets that accuracy gates read.
    gated_data: frozenset[str] = frozenset()
    # The recipe's name.
    name: str = ""
    # The release in production.
    baseline: Path | None = None
    # The id of the step that gives the engine.
    engine: str = ""
    # How many different gates judge that engine's accuracy.
    accuracy_gates: int = 1
    # The task that the recipe names, and whether a task may choose how images are prepared.
    task: Task | None = None
    guesses: bool = True
    # Whether its gates or shapes are written in terms of the model's tensors, and not of a task's results.
    tensors: bool = False
    # The `format` of each of the recipe's packages.
    formats: frozenset[str] = frozenset()

    def engine_uses(self, **data: str) -> Uses:
        """Return the uses of a step that runs an engine: the tools and device of its target, or of every one.

        `data` names the data sets to read, by role.
        """
        targets = [self.target] if self.target else self.targets
        return Uses(
            data={role: self.data_set(name) for role, name in data.items()},
            tools=[tool for target in targets for tool in target.definition.tools],
            device=", ".join(dict.fromkeys(target.hardware() for target in targets)),
        )

    def task_step(self, data: str | None = None) -> dict[str, Implied]:
        """Return, for `Uses.implied`, the input "task" with the preprocessing of this data set or a gated one."""
        return {"task": Implied("task", ForData(data=self.data_set(data or self.judged_data)))}

    @property
    def judged_data(self) -> str:
        """A data set that a gate reads, or else any."""
        return min(self.gated_data & self.data.keys() or self.data.keys(), default="validation")

    def data_set(self, name: str) -> str:
        """Return `name`, or raise an InputError if the recipe has no such data set."""
        if name not in self.data:
            hint = suggest(name, self.data) if self.data else ""
            raise InputError(f"there is no data set `{name}`. Add it under `data:`, or name another. {hint}".strip())
        return name

    @property
    def tuning_data(self) -> str | None:
        """What searches may read: never the data that the gates do."""
        return next((name for name in ("tuning", "calibration") if name in self.data), None)

    @property
    def job_data(self) -> str:
        """What a job's settings are timed on: the tuning data, if it has the gated data's kind of items."""
        kinds = {name: type(data) for name, data in self.data.items()}
        return (
            self.tuning_data
            if self.tuning_data and kinds[self.tuning_data] is kinds.get(self.judged_data)
            else self.judged_data
        )


@dataclass(frozen=True)
class Uses:
    """What `prepare` returns: all that one step reads besides its pass's fixed inputs. It is part of the key."""

    # Names of data sets. Each arrives in `Context.data`, under its role here.
    data: Mapping[str, str] = field(default_factory=dict)
    # Files or folders by role, which count by their content.
    files: Mapping[str, Path] = field(default_factory=dict)
    # Distributions, which count by their versions.
    tools: Iterable[str] = ()
    # The hardware that the result depends on.
    device: str | None = None
    # What planning found out and `run` needs: a dataclass or a mapping, of JSON values and paths.
    facts: Any = field(default_factory=dict)
    # More kinds of input, where the options call for them.
    takes: tuple[str, ...] = ()
    # Kinds of input that come from a step of their own.
    implied: Mapping[str, Implied] = field(default_factory=dict)
    # The step measures time, so nothing runs beside it.
    alone: bool = False
    # The step reads files that no list names, so it runs where the recipe is.
    local: bool = False
    # Raises SetupError if this host cannot run the step.
    require: Callable[[], None] | None = None
    # The engine that the step gives cannot run here, so its gates are packed for `optimize verify --run`.
    deferred: bool = False
