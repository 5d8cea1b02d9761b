"""One recipe's steps on their way to results: what each may take, whether it needs to run, and what it gave."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optimizer.api import Artifact, Context
from optimizer.data import DataSet
from optimizer.errors import GateError, OptimizeError, StepError
from optimizer.pipeline.caching.store import Store
from optimizer.pipeline.execution.executor import Job, Outcome
from optimizer.pipeline.planning import preflight
from optimizer.pipeline.planning.steps import Result, Step, gates_of
from optimizer.storage import digests


def available(step: Step, steps: dict[str, Step], results: Mapping[str, Result]) -> dict[str, Artifact]:
    """The step's inputs that exist. For a pass that waits for gates, the engines that also passed theirs."""
    links = {name: link for name, link in step.inputs.items() if link.step in results and results[link.step].done}
    if step.after:
        gates = ((x.step, g) for x in links.values() for g in gates_of(x.step, steps) if not g.deferred)
        failed = {engine for engine, gate in gates if gate.id in results and not results[gate.id].passed}
        links = {name: link for name, link in links.items() if link.step not in failed}
    return {name: results[link.step].outputs[link.kind] for name, link in links.items()}


@dataclass(eq=False)
class Plan:
    steps: dict[str, Step]
    store: Store
    scratch: Path
    # Ids or pass names whose cached results are not to be used.
    rerun: Collection[str] = ()
    results: dict[str, Result] = field(default_factory=dict)
    # What stopped the plan as a whole.
    problems: list[OptimizeError] = field(default_factory=list)
    _checked: set[bool] = field(default_factory=set)

    def unblocked(self, step: Step) -> bool:
        """Exporting and loading come first, so that all the rest can be checked against what they give."""
        roots = (other.id for other in self.steps.values() if step.waits_for and not other.waits_for)
        return all(need in self.results for need in (*step.waits_for, *roots))

    def input_problems(self, model: Mapping[str, Any] | None) -> list[OptimizeError]:
        steps = self.steps.values()
        data = {step.uses.data[role]: found for step in steps for role, found in self.data(step).items()}
        return preflight.input_problems(self.steps, model, data)

    def check_before(self, step: Step) -> None:
        """Once before the first root that has to run, and once before the first of the others."""
        if (exported := bool(step.waits_for)) not in self._checked:
            self._checked.add(exported)
            models = (
                result.outputs["original"].meta for result in self.results.values() if "original" in result.outputs
            )
            self.problems += self.input_problems(
                next(models, None) if exported else preflight.source_outline(self.steps)
            )

    def _inputs(self, step: Step) -> dict[str, Artifact]:
        return available(step, self.steps, self.results)

    def identity(self, step: Step) -> str:
        """Equal for steps, of any recipe, that would do the same work."""
        return digests.of_value(self.store.fingerprint(step, self._inputs(step), reads=[]))

    def without_running(self, step: Step) -> Result | None:
        inputs = self._inputs(step)
        if step.definition.gathers and not inputs:
            error = GateError(f"{step.id} has nothing to choose from: no engine passed its gates.")
            return Result("failed", error=error)
        if not step.definition.gathers and (lost := [x.step for name, x in step.inputs.items() if name not in inputs]):
            how = "failed its gates" if self.results[lost[0]].done else "did not finish"
            return Result("skipped", reason=f"{lost[0]} {how}")
        if step.deferred:
            return Result("skipped", reason="deferred")
        return None if step.aliases & set(self.rerun) else self.store.find(step, inputs)

    def data(self, step: Step) -> dict[str, DataSet]:
        """The step's data sets that can be read by now."""
        inputs, found = self._inputs(step), {}
        for role, name in step.uses.data.items():
            data, staged = self.store.recipe.data[name], inputs.get(f"data:{role}")
            if staged or not data.staging():
                found[role] = data.stored_in(staged.folder) if staged else data
        return found

    def _workspace(self, step: Step) -> Path:
        return self.scratch / str(list(self.steps).index(step.id))

    def job(self, step: Step) -> Job:
        workspace, store, uses = self._workspace(step), self.store, step.uses
        workspace.mkdir(parents=True, exist_ok=True)
        inputs = {name: artifact for name, artifact in self._inputs(step).items() if not name.startswith("data:")}
        context = Context(
            inputs, workspace, self.data(step), step.target, uses.facts, store.recipe.folder, store.cache.hints
        )
        isolated = step.definition.isolated or uses.alone or uses.local
        log = workspace.with_suffix(".log")
        return Job(step.name, step.options, context, log, isolated=isolated, timeout=step.timeout, demand=step.demand)

    def collect(self, step: Step, outcome: Outcome) -> Result:
        error = outcome.error
        if error is None:
            try:
                return self.store.save(step, self._inputs(step), outcome)
            except OptimizeError as raised:
                error = raised
            except (OSError, TypeError) as raised:
                error = StepError(f"its result cannot be stored: {raised}. Make room, or pass another `--cache-dir`.")
        fingerprint = self.store.fingerprint(step, self._inputs(step))
        result = Result(
            "failed", digests.of_value(fingerprint), outcome.seconds, fingerprint, notes=outcome.context.notes
        )
        result.error, result.log = type(error)(f"{step.id} failed: {error}"), self._workspace(step).with_suffix(".log")
        return result

    def finish(self, step: Step, result: Result) -> None:
        if result.done:
            self.store.remember(step, result)
            if step.definition.judge:
                try:
                    result.verdict = self.store.judge(step, result.key, self._lineage(step) | result.outputs)
                except Exception as error:
                    kind = type(error) if isinstance(error, OptimizeError) else StepError
                    result.status, result.error = "failed", kind(f"{step.where}: {error}")
        self.results[step.id] = result

    def _lineage(self, step: Step) -> dict[str, Artifact]:
        """The nearest artifact of each kind among all that the step was made from."""
        found: dict[str, Artifact] = {}
        ancestors = [step]
        for ancestor in ancestors:
            found = self._inputs(ancestor) | found
            ancestors += [self.steps[x.step] for x in ancestor.inputs.values() if self.steps[x.step] not in ancestors]
        return found
