"""Runs each step as soon as its inputs exist: from the cache if it can, and otherwise on the executor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from pathlib import Path

from optimizer import digests
from optimizer.api import Artifact, Context
from optimizer.data import DataSet
from optimizer.errors import GateError, OptimizeError, StepError
from optimizer.pipeline.executor import Executor, Job, Outcome
from optimizer.pipeline.steps import Result, Step, gates_of
from optimizer.pipeline.store import Store

# Told of each step twice at most: with None when it starts, and with its result when it ends.
Listener = Callable[[Step, Result | None], None]


def available(step: Step, steps: dict[str, Step], results: Mapping[str, Result]) -> dict[str, Artifact]:
    """The step's inputs that exist. For a pass that gathers engines, those that also passed their gates."""
    links = {name: link for name, link in step.inputs.items() if link.step in results and results[link.step].done}
    if step.definition.gathers:
        failed = {
            x.step
            for x in links.values()
            for g in gates_of(x.step, steps)
            if g.id in results and not results[g.id].passed
        }
        links = {name: link for name, link in links.items() if link.step not in failed}
    return {name: results[link.step].outputs[link.kind] for name, link in links.items()}


@dataclass
class Scheduler:
    steps: dict[str, Step]
    store: Store
    executor: Executor
    scratch: Path
    jobs: int
    listener: Listener
    # Ids or pass names whose cached results are not to be used.
    rerun: Collection[str] = ()
    results: dict[str, Result] = field(default_factory=dict)

    def run(self, ids: Collection[str], before_work: Callable[[], None]) -> None:
        """Settle these steps. `before_work` is called before any is handed to the executor, and may raise."""
        waiting = [step for step in self.steps.values() if step.id in ids]
        ready: list[Step] = []
        running: dict[Future[Outcome], Step] = {}
        while waiting or ready or running:
            for step in list(waiting):
                if all(need in self.results for need in step.waits_for):
                    waiting.remove(step)
                    if result := self._without_running(step):
                        self._finish(step, result)
                    else:
                        ready.append(step)
            # A step that runs alone waits until nothing else can run, so that it never holds others up.
            for step in sorted(ready, key=lambda step: step.uses.alone):
                busy = any(other.uses.alone for other in running.values()) or len(running) >= self.jobs
                if not busy and not (step.uses.alone and running):
                    before_work()
                    ready.remove(step)
                    self.listener(step, None)
                    running[self.executor.submit(self.job(step))] = step
            for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                step = running.pop(future)
                self._finish(step, self._collect(step, future.result()))

    def _inputs(self, step: Step) -> dict[str, Artifact]:
        return available(step, self.steps, self.results)

    def _without_running(self, step: Step) -> Result | None:
        inputs = self._inputs(step)
        if step.definition.gathers and not inputs:
            return Result(
                "failed", error=GateError(f"{step.id} has nothing to choose from: no engine passed its gates.")
            )
        if not step.definition.gathers and (lost := [x.step for name, x in step.inputs.items() if name not in inputs]):
            return Result("skipped", reason=f"{lost[0]} did not finish")
        if step.deferred:
            return Result("skipped", reason="deferred")
        forced = {step.id, step.id.partition("@")[0], step.name} & set(self.rerun)
        return None if forced else self.store.find(step, inputs)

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
        workspace, recipe = self._workspace(step), self.store.recipe
        workspace.mkdir(exist_ok=True)
        inputs = {name: artifact for name, artifact in self._inputs(step).items() if not name.startswith("data:")}
        context = Context(
            inputs, workspace, self.data(step), step.target, step.uses.facts, recipe.folder, self.store.cache.hints
        )
        return Job(
            step.name, step.options, context, workspace.with_suffix(".log"), step.definition.isolated or step.uses.alone
        )

    def _collect(self, step: Step, outcome: Outcome) -> Result:
        error = outcome.error
        if error is None:
            try:
                return self.store.save(step, self._inputs(step), outcome)
            except (OptimizeError, OSError, TypeError) as raised:
                error = (
                    raised if isinstance(raised, OptimizeError) else StepError(f"its result cannot be stored: {raised}")
                )
        fingerprint = self.store.fingerprint(step, self._inputs(step))
        result = Result(
            "failed", digests.of_value(fingerprint), outcome.seconds, fingerprint, notes=outcome.context.notes
        )
        result.error, result.log = type(error)(f"{step.id} failed: {error}"), self._workspace(step).with_suffix(".log")
        return result

    def _finish(self, step: Step, result: Result) -> None:
        if result.done:
            self.store.remember(step, result)
            if step.definition.judge:
                try:
                    result.verdict = self.store.judge(step, result.key, self._lineage(step) | result.outputs)
                except Exception as error:
                    kind = type(error) if isinstance(error, OptimizeError) else StepError
                    result.status, result.error = "failed", kind(f"{step.where}: {error}")
        self.results[step.id] = result
        self.listener(step, result)

    def _lineage(self, step: Step) -> dict[str, Artifact]:
        """The nearest artifact of each kind among all that the step was made from."""
        found: dict[str, Artifact] = {}
        ancestors = [step]
        for ancestor in ancestors:
            found = self._inputs(ancestor) | found
            ancestors += [self.steps[x.step] for x in ancestor.inputs.values() if self.steps[x.step] not in ancestors]
        return found
