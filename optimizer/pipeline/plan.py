"""One recipe's steps on their way to results: what each may take, whether it needs to run, and what it gave."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from optimizer.api import Artifact, Context
from optimizer.core.options import usercode
from optimizer.data import DataSet
from optimizer.data.raw import RawDataSet
from optimizer.pipeline.caching.store import Store
from optimizer.pipeline.caching.watch import Watch
from optimizer.pipeline.execution.executor import Job, Outcome
from optimizer.pipeline.planning import needless_steps, preflight
from optimizer.pipeline.planning.steps import Result, Step, gates_of
from optimizer.runtime import digests
from optimizer.runtime.errors import GateError, InputError, OptimizeError, StepError

# How often a step is tried while its files keep being written to.
_ATTEMPTS = 3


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
    # By step: the watch on its job's files, and the outcomes that were thrown away because one was written to.
    _watches: dict[str, Watch] = field(default_factory=dict)
    _discarded: dict[str, list[Outcome]] = field(default_factory=dict)
    # Gates that have measured, and wait for a verdict.
    _unjudged: dict[str, Result] = field(default_factory=dict)
    # Steps that a failure has made pointless, each with the reason to give.
    _wasted: dict[str, str] = field(default_factory=dict)

    def unblocked(self, step: Step) -> bool:
        early = (other.id for other in self.steps.values() if other.early and not step.early)
        return all(need in self.results for need in (*step.waits_for, *early))

    def input_problems(self, model: Mapping[str, Any] | None) -> list[OptimizeError]:
        # `task` reads its data as it is written, and all the others as `task` completes it.
        steps = [step for step in self.steps.values() if "task" not in step.definition.gives]
        data = {step.uses.data[role]: found for step in steps for role, found in self.data(step).items()}
        return preflight.input_problems(self.steps, model, data)

    def check_before(self, step: Step) -> None:
        """Once before the first early step that has to run, and once before the first of the others."""
        exported = not step.early
        if exported not in self._checked and not self.awaits_verdict(step):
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
        return self.store.identity(step, self._inputs(step))

    def awaits_verdict(self, step: Step) -> bool:
        return step.id in self._unjudged

    def abandoned(self, step: Step) -> Result | None:
        """The result of a step that a failure has made pointless."""
        reason = "the run stopped first" if self.problems else self._wasted.get(step.id)
        return Result("skipped", reason=reason) if reason else None

    def without_running(self, step: Step) -> Result | None:
        inputs = self._inputs(step)
        if step.definition.gathers and not inputs:
            error = GateError(f"{step.id} has nothing to choose from: no engine passed its gates.")
            return Result("failed", error=error)
        if not step.definition.gathers and (lost := [x.step for name, x in step.inputs.items() if name not in inputs]):
            if self.results[lost[0]].needless:
                return replace(self.results[lost[0]])
            how = "failed its gates" if self.results[lost[0]].done else "did not finish"
            return Result("skipped", reason=f"{lost[0]} {how}")
        if step.deferred:
            return Result("skipped", reason="deferred")
        if step.instead_of and not any(self.results[g].done and not self.results[g].passed for g in step.after):
            return Result("skipped", reason=f"{step.instead_of} failed no gate", needless=True)
        return None if step.aliases & set(self.rerun) else self.store.find(step, inputs)

    def data(self, step: Step) -> dict[str, DataSet]:
        """The step's data sets that can be read by now."""
        inputs = self._inputs(step)
        found: dict[str, DataSet] = {}
        for role, name in step.uses.data.items():
            data, staged = self.store.recipe.data[name], inputs.get(f"data:{role}")
            if isinstance(data, RawDataSet) and "data:preprocessing" in step.inputs:
                if defaults := inputs.get("data:preprocessing"):
                    suited = defaults.meta["items"] == data.kind
                    found[role] = data.with_defaults(defaults.meta["options"]) if suited else data
            elif staged or not data.staging():
                found[role] = data.stored_in(staged.folder) if staged else data
        return found

    def _workspace(self, step: Step) -> Path:
        return self.scratch / str(list(self.steps).index(step.id))

    def _log(self, step: Step) -> Path:
        return self._workspace(step).with_suffix(".log")

    def job(self, step: Step) -> Job:
        """The step's next piece of work: to run, or for a gate that has its measurements, to judge them."""
        workspace, store, uses = self._workspace(step), self.store, step.uses
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir(parents=True)
        job = Job(
            step.name, step.options, Context({}, workspace), self._log(step), isolated=False, timeout=step.timeout
        )
        if self.awaits_verdict(step):
            self._watches[step.id] = store.watch_judge(step)
            context = Context(self._judged(step, self._unjudged[step.id]), workspace)
            return replace(job, context=context, isolated=bool(usercode.named_in(step.options)), judging=True)
        discovered = [path for outcome in self._discarded.get(step.id, []) for path in outcome.context.discovered]
        self._watches[step.id] = store.watch(step, self._inputs(step), discovered)
        inputs = {name: artifact for name, artifact in self._inputs(step).items() if not name.startswith("data:")}
        context = Context(
            inputs, workspace, self.data(step), step.target, uses.facts, store.recipe.folder, store.cache.hints
        )
        isolated = step.definition.isolated or uses.alone or uses.local
        return replace(job, context=context, isolated=isolated, demand=step.demand)

    def _read_whole(self, step: Step, outcome: Outcome) -> bool:
        """Whether the job read the content that its key names. If not it is to be done again, or this raises."""
        watch, context = self._watches.pop(step.id), outcome.context
        # In this order, so that the stamps also vouch for the digests of what was only now discovered.
        edited = watch.edited(context.discovered)
        touched = watch.touched(context.discovered)
        if (changed := edited or touched) is None:
            return True
        if not context.reusable:
            # Nothing is stored, and users' code may well write to its own folders.
            context.warnings.append(f"{changed.name} was written to during the run")
            return True
        discarded = self._discarded.setdefault(step.id, [])
        discarded.append(outcome)
        if edited or len(discarded) >= _ATTEMPTS:
            raise InputError(f"{changed} changed during the run. Run again once nothing is writing to it.")
        return False

    def collect(self, step: Step, outcome: Outcome) -> Result | None:
        """What a job's outcome amounts to. None if the job has to be done again."""
        if outcome.cancelled:
            return self.abandoned(step)
        error = outcome.error
        if error is None:
            try:
                return self._keep(step, outcome) if self._read_whole(step, outcome) else None
            except OptimizeError as raised:
                error = raised
            except (OSError, TypeError) as raised:
                error = StepError(f"its result cannot be stored: {raised}. Make room, or pass another `--cache-dir`.")
        if measured := self._unjudged.get(step.id):
            error = type(error)(f"{step.where}: {error}")
            return replace(measured, status="failed", verdict=None, error=error, log=self._log(step))
        fingerprint = self.store.fingerprint(step, self._inputs(step))
        result = Result(
            "failed", digests.of_value(fingerprint), outcome.seconds, fingerprint, notes=outcome.context.notes
        )
        result.error, result.log = type(error)(f"{step.id} failed: {error}"), self._log(step)
        return result

    def _keep(self, step: Step, outcome: Outcome) -> Result:
        if (result := self._unjudged.get(step.id)) is None:
            return self.store.save(step, self._inputs(step), outcome)
        if outcome.verdict is None:
            raise StepError(f"the `judge` of the pass `{step.name}` returned no Verdict.")
        result.verdict = outcome.verdict
        self.store.save_verdict(step, result, self._judged(step, result))
        return result

    def finish(self, step: Step, result: Result) -> bool:
        """Record `result`. Returns False for a gate whose verdict is not in the cache: it needs one more job."""
        if result.done and not self.awaits_verdict(step):
            self.store.remember(step, result)
            if step.definition.judge:
                result.verdict = self.store.find_verdict(step, result, self._judged(step, result))
                if result.verdict is None:
                    self._unjudged[step.id] = result
                    return False
        self.results[step.id] = result
        if result.status == "failed":
            failed = [name for name, other in self.results.items() if other.status == "failed"]
            self._wasted = dict.fromkeys(needless_steps.wasted(self.steps, failed), f"{step.id} failed") | self._wasted
        return True

    def _judged(self, step: Step, result: Result) -> dict[str, Artifact]:
        return self._lineage(step) | result.outputs

    def _lineage(self, step: Step) -> dict[str, Artifact]:
        """The nearest artifact of each kind among all that the step was made from."""
        found: dict[str, Artifact] = {}
        ancestors = [step]
        for ancestor in ancestors:
            found = self._inputs(ancestor) | found
            ancestors += [self.steps[x.step] for x in ancestor.inputs.values() if self.steps[x.step] not in ancestors]
        return found
