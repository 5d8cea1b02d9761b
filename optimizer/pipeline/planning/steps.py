"""A step of the DAG, and what became of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from optimizer.api import Artifact, Pass, Uses
from optimizer.core.options import Options
from optimizer.core.system import tools
from optimizer.core.system.targets import Target
from optimizer.evaluation.verdicts import Verdict
from optimizer.recipe import registry
from optimizer.runtime import OptimizeError


@dataclass(frozen=True)
class Link:
    """One output of a step."""

    step: str
    kind: str


@dataclass(frozen=True)
class NodeDemand:
    """What a step asks of a cluster."""

    nodes: tuple[str, ...]
    cpus: int
    gpu: bool
    # Of the step's tools, on those nodes.
    versions: dict[str, str | None]


@dataclass
class Step:
    id: str
    name: str
    options: Options
    uses: Uses
    target: Target | None
    # By the name under which the pass gets each. Staged samples are "data:ROLE", and what the task
    # adds to raw data sets' options is "data:preprocessing".
    inputs: dict[str, Link]
    # `file:line: passes[3].int8`, for messages.
    where: str
    # Gates that must have been judged first, which are not inputs.
    after: list[str] = field(default_factory=list)
    # An engine's id. The step runs only if that engine fails one of the gates in `after`.
    instead_of: str | None = None
    # A gate that is packed into the release instead of being run.
    deferred: bool = False
    timeout: float | None = None
    cpus: int | None = None
    # None for a step that runs on this host.
    demand: NodeDemand | None = None
    # The one of the recipe's `stages` that it belongs to. A step that runs several belongs to the first.
    stage: str | None = None

    @property
    def aliases(self) -> set[str]:
        return {self.id, self.id.partition("@")[0], self.name}

    @property
    def versions(self) -> dict[str, str | None]:
        return self.demand.versions if self.demand else {name: tools.version(name) for name in self.tools}

    @property
    def definition(self) -> Pass[Any]:
        return registry.get(self.name)

    @property
    def builds_engine(self) -> bool:
        return "engine" in self.definition.gives and not self.definition.gathers

    @property
    def waits_for(self) -> list[str]:
        return list(dict.fromkeys([link.step for link in self.inputs.values()] + self.after))

    @property
    def early(self) -> bool:
        """Whether it exports, stages samples or finds the task. Those run first, so that the rest can be checked."""
        return not self.waits_for or not {"original", "task", "samples"}.isdisjoint(self.definition.gives)

    @property
    def tools(self) -> list[str]:
        return list(dict.fromkeys([*self.definition.tools, *self.uses.tools]))


@dataclass
class Result:
    status: Literal["ran", "cached", "failed", "skipped"]
    key: str | None = None
    seconds: float = 0.0
    fingerprint: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Artifact] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    verdict: Verdict | None = None
    error: OptimizeError | None = None
    log: Path | None = None
    # Why it was skipped.
    reason: str | None = None
    # False for a step that runs every time.
    reusable: bool = True
    # It was skipped since there was no call for it, and not because something failed.
    needless: bool = False

    @property
    def done(self) -> bool:
        return self.status in ("ran", "cached")

    @property
    def passed(self) -> bool:
        return self.done and (self.verdict is None or self.verdict.passed)


def gates_of(engine: str, steps: dict[str, Step]) -> list[Step]:
    return [s for s in steps.values() if s.definition.judge and s.inputs.get("engine") == Link(engine, "engine")]


def ancestors(name: str, steps: dict[str, Step]) -> list[str]:
    """Return `name` and the ids of all the steps that it is made from, the nearest first."""
    found = [name]
    for step in found:
        found += [link.step for link in steps[step].inputs.values() if link.step not in found]
    return found
