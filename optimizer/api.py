"""What a pass is, and all that it sees. A pass knows nothing of caching, processes or the terminal."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from optimizer.errors import InputError, suggest
from optimizer.metrics.verdicts import Gate, Verdict
from optimizer.options import InputPath, Names, Number, Options, Share
from optimizer.options.implied import Implied
from optimizer.tensors import signature

if TYPE_CHECKING:
    import onnx_ir as ir

    from optimizer.data import DataSet
    from optimizer.system.targets import Target
    from optimizer.tensors.profiles import Profile

__all__ = ["Artifact", "Context", "Gate", "Implied", "InputPath", "Names", "Number", "Options", "Pass", "Setting"]
__all__ += ["Share", "Uses", "Verdict"]

T = TypeVar("T", bound=Options)
META = "artifact.json"
MODEL = "model.onnx"
# In a gate's output: a batch, and then the engine's outputs for it, which `optimize verify --run` replays.
SAMPLES = "samples.arrays"


@dataclass(frozen=True)
class Artifact:
    """A folder that a step wrote, named by its content. It must not be changed."""

    folder: Path
    digest: str

    @cached_property
    def meta(self) -> dict[str, Any]:
        path = self.folder / META
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}

    @property
    def inputs(self) -> list[signature.Tensor]:
        return signature.from_json(self.meta["inputs"], self.meta.get("accepted"))


@dataclass
class Context:
    """One step's inputs, and the place for its outputs."""

    # By kind. A pass that gathers engines gets each under its id.
    inputs: Mapping[str, Artifact]
    workspace: Path
    data: Mapping[str, DataSet] = field(default_factory=dict)
    target: Target | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    # The recipe's folder.
    folder: Path = Path()
    # Outlives the step, for what only saves time, such as a timing cache. It is not part of the key.
    hints: Path | None = None
    # For a pass that can merge: which of how many shards this is, and when merging, each shard's workspace.
    shard: tuple[int, int] = (0, 1)
    parts: Sequence[Path] = ()

    # Set by the pass: JSON values for the manifest, and what the user should be told.
    notes: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Files and folder listings that were read besides those in the options. They become part of the key.
    discovered: set[Path] = field(default_factory=set)
    # Outputs that are an input unchanged: kind to the input's name.
    unchanged: dict[str, str] = field(default_factory=dict)

    def output(self, kind: str) -> Path:
        """The folder in which to write the output of this kind."""
        folder = self.workspace / kind
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def describe(self, kind: str, **meta: Any) -> None:
        (self.output(kind) / META).write_text(json.dumps(meta, sort_keys=True, allow_nan=False), encoding="utf-8")

    def load_model(self, kind: str = "model") -> ir.Model:
        from calibration.graphs import graph

        return graph.load(self.inputs[kind].folder / MODEL)

    def give_model(self, model: ir.Model, **meta: Any) -> None:
        """Save `model` as this step's model. `meta` is laid over the input model's."""
        from calibration.graphs import graph

        graph.save(graph.normalize(model), self.output("model") / MODEL)
        inherited = self.inputs["model"].meta if "model" in self.inputs else {}
        self.describe("model", **(inherited | meta | signature.describe(model)))

    def give_fp32(self) -> None:
        """For a pass that keeps precision: its model is the one to time against, unless that was lowered before."""
        self.unchanged["fp32"] = "fp32" if "precision" in self.inputs["model"].meta else "model"

    @property
    def profiles(self) -> list[Profile]:
        return list(self.inputs["profiles"].meta["profiles"]) if "profiles" in self.inputs else []


@dataclass(frozen=True)
class Uses:
    """What one step reads besides its pass's fixed inputs. All of it is part of the key."""

    # Names of data sets. Each arrives in `Context.data`, under its role here.
    data: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Path] = field(default_factory=dict)
    tools: Iterable[str] = ()
    device: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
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


@dataclass(frozen=True)
class Setting:
    """Where an entry stands in its recipe, for deciding what it uses."""

    folder: Path
    model: str
    data: Mapping[str, DataSet]
    targets: Sequence[Target]
    target: Target | None
    # The options of the nearest entry that gives each kind.
    upstream: Mapping[str, Any]
    # Whether the gates of this step's engine are deferred.
    deferred: bool = False
    # The data sets that gates read.
    gated_data: frozenset[str] = frozenset()
    name: str = ""
    # The release in production.
    baseline: Path | None = None
    # The id of the step that gives the engine.
    engine: str = ""

    def engine_uses(self) -> Uses:
        """The tools and the device of a step that runs an engine: its target's, or after `select`, every target's."""
        targets = [self.target] if self.target else self.targets
        tools = [tool for target in targets for tool in target.runtime.tools]
        return Uses(tools=tools, device=", ".join(dict.fromkeys(target.hardware() for target in targets)))

    def data_set(self, name: str) -> str:
        if name not in self.data:
            hint = suggest(name, self.data) if self.data else ""
            raise InputError(
                f"there is no data set `{name}`. Add it under `data:`, or name another with `data`. {hint}".strip()
            )
        return name

    @property
    def tuning_data(self) -> str | None:
        """What searches may read: never the data that the gates do."""
        return next((name for name in ("tuning", "calibration") if name in self.data), None)


@dataclass(frozen=True)
class Pass(Generic[T]):
    options: type[T]
    run: Callable[[T, Context], None]
    takes: tuple[str, ...] = ()
    gives: tuple[str, ...] = ()
    # Taken if an earlier entry gives them.
    may_take: tuple[str, ...] = ()
    # Raise this when the same inputs would give another result.
    version: int = 1
    # Distributions whose versions the result depends on.
    tools: tuple[str, ...] = ()
    per_target: bool = False
    # Takes every engine among its `needs` that passed its gates, across targets.
    gathers: bool = False
    # Runs only once its engine has passed its gates.
    awaits_gates: bool = False
    # Joins what `run` gave for each `Context.shard`, into just what one run would have given.
    merge: Callable[[T, Context], None] | None = None
    # Completes the options from those of the engine's `parity` entry.
    inherit: Callable[[T, Any], T] | None = None
    prepare: Callable[[T, Setting], Uses] | None = None
    # Raises InputError, before any long step, given the source model's description and the data sets.
    check: Callable[[T, Mapping[str, Any], Mapping[str, DataSet]], None] | None = None
    # A gate gives "gate", and judges it here. It gets that and the nearest artifact of every other kind.
    judge: Callable[[T, Mapping[str, Artifact]], Verdict] | None = None
    # For `optimize diagnose`: lines on what costs this step accuracy. It gets the data set "diagnosis".
    diagnose: Callable[[T, Context], list[str]] | None = None
    # Options that `run` does not read, thresholds above all, and that stay out of the key.
    unkeyed: tuple[str, ...] = ()
    # The gate can run later on another host, from its inputs alone.
    replayable: bool = False
    # It runs users' code or measures memory, so it gets a process that no other step has used or will.
    isolated: bool = False
    # Only other passes add it.
    internal: bool = False
    # Its results outlive upgrades: `version` alone stands for its code in the key.
    lasting: bool = False
