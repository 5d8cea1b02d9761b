"""The state of one recipe's run: each step's inputs, whether it needs to run, its job, and its result."""

import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from optimizer.api import Artifact, Context
from optimizer.core.options import usercode
from optimizer.data import DataSet
from optimizer.data.raw import RawDataSet
from optimizer.pipeline.caching.store import StepStore
from optimizer.pipeline.caching.watch import FileWatch
from optimizer.pipeline.execution.executor import Job, Outcome
from optimizer.pipeline.planning import needless_steps, preflight
from optimizer.pipeline.planning.steps import Result, Step, ancestors, gates_of
from optimizer.runtime import GateError, InputError, OptimizeError, StepError, digests

# How often a step is tried while its files keep being written to.
_ATTEMPTS = 3


def available_inputs(step: Step, steps: dict[str, Step], results: Mapping[str, Result]) -> dict[str, Artifact]:
    """Return the step's inputs that exist. If it waits for gates, engines that failed theirs are left out."""
    links = {name: link for name, link in step.inputs.items() if link.step in results and results[link.step].done}
    if step.after:
        gates = ((x.step, g) for x in links.values() for g in gates_of(x.step, steps) if not g.deferred)
        failed = {engine for engine, gate in gates if gate.id in results and not results[gate.id].passed}
        left_out = failed | {gate.id for engine in failed for gate in gates_of(engine, steps)}
        links = {name: link for name, link in links.items() if link.step not in left_out}
    return {name: results[link.step].outputs[link.kind] for name, link in links.items()}


@dataclass(eq=False)
class RunPlan:
    steps: dict[str, Step]
    store: StepStore
    scratch: Path
    # Ids or pass names whose cached results are not to be used.
    rerun: Collection[str] = ()
    results: dict[str, Result] = field(default_factory=dict)
    # What stopped the plan as a whole.
    problems: list[OptimizeError] = field(default_factory=list)
    # Holds False once the source model has been checked, and True once the exported one has.
    _checked: set[bool] = field(default_factory=set)
    # By step: the watch on its job's files, and the outcomes that were thrown away because one was written to.
    _watches: dict[str, FileWatch] = field(default_factory=dict)
    _discarded: dict[str, list[Outcome]] = field(default_factory=dict)
    # Gates that have measured, and wait for a verdict.
    _unjudged: dict[str, Result] = field(default_factory=dict)
    # Steps that a failure has made pointless, each with the reason to give.
    _needless: dict[str, str] = field(default_factory=dict)

    def unblocked(self, step: Step) -> bool:
        early = (other.id for other in self.steps.values() if other.early and not step.early)
        return all(need in self.results for need in (*step.waits_for, *early))

    def input_problems(self, *, exported: bool) -> list[OptimizeError]:
        """Return what does not fit the source model, or else the `exported` one."""
        problems = []
        for steps in preflight.by_stage(self.steps):
            outputs = (self.results[name].outputs for name in steps if name in self.results)
            models = (found["original"].meta for found in outputs if "original" in found)
            # Raw data fits the model only as `task` completes it.
            data = {
                step.uses.data[role]: found
                for step in steps.values()
                for role, found in self.data(step).items()
                if "data:preprocessing" in step.inputs or not found.raw
            }
            problems += preflight.input_problems(
                steps, next(models, None) if exported else preflight.source_outline(steps), data
            )
        return problems

    def check_before(self, step: Step) -> None:
        """Check the data and options, once before the first early step that has to run and once before the rest."""
        exported = not step.early
        if exported not in self._checked and not self.awaits_verdict(step):
            self._checked.add(exported)
            self.problems += self.input_problems(exported=exported)

    def _inputs(self, step: Step) -> dict[str, Artifact]:
        return available_inputs(step, self.steps, self.results)

    def identity(self, step: Step) -> str:
        return self.store.identity(step, self._inputs(step))

    def awaits_verdict(self, step: Step) -> bool:
        return step.id in self._unjudged

    def abandoned(self, step: Step) -> Result | None:
        """Return a skipped result if a failure has made the step pointless."""
        reason = "the run stopped first" if self.problems else self._needless.get(step.id)
        return Result("skipped", reason=reason) if reason else None

    def result_without_running(self, step: Step) -> Result | None:
        """Return the step's result if it is cached, skipped or has nothing to choose from, and None if it must run."""
        inputs = self._inputs(step)
        if step.definition.gathers and not any(step.inputs[name].kind == "engine" for name in inputs):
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
        """Return the step's data sets that can be read by now, by role."""
        inputs = self._inputs(step)
        found: dict[str, DataSet] = {}
        for role, name in step.uses.data.items():
            data, staged = self.store.recipe.data[name], inputs.get(f"data:{role}")
            if data.staging() and not staged:
                continue
            data = data.stored_in(staged.folder) if staged else data
            if not (isinstance(data, RawDataSet) and "data:preprocessing" in step.inputs):
                found[role] = data
            elif defaults := inputs.get("data:preprocessing"):
                found[role] = data.completed(defaults.meta, defaults.folder)
        return found

    def _workspace(self, step: Step) -> Path:
        return self.scratch / str(list(self.steps).index(step.id))

    def _log(self, step: Step) -> Path:
        return self._workspace(step).with_suffix(".log")

    def job(self, step: Step) -> Job:
        """Return the step's next job: to run, or for a gate that has its measurements, to judge them."""
        workspace, store, uses = self._workspace(step), self.store, step.uses
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir(parents=True)
        new_job = partial(Job, step.name, step.options, log=self._log(step), timeout=step.timeout)
        if self.awaits_verdict(step):
            self._watches[step.id] = store.watch_judge(step)
            context = Context(self._artifacts_to_judge(step, self._unjudged[step.id]), workspace)
            return new_job(context, isolated=bool(usercode.named_in(step.options)), judging=True)
        discovered = [path for outcome in self._discarded.get(step.id, []) for path in outcome.context.discovered]
        self._watches[step.id] = store.watch(step, self._inputs(step), discovered)
        inputs = {name: artifact for name, artifact in self._inputs(step).items() if not name.startswith("data:")}
        folder, hints = store.recipe.folder, store.cache.hints
        context = Context(inputs, workspace, self.data(step), step.target, uses.facts, folder, hints)
        isolated = step.definition.isolated or uses.alone or uses.local
        return new_job(context, isolated=isolated, demand=step.demand)

    def _read_keyed_content(self, step: Step, outcome: Outcome) -> bool:
        """Return whether the job read the content that its key names. If not, it is to be repeated, or this raises."""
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
        """Store a job's outcome and return the step's result, or None if the job has to be repeated."""
        if outcome.cancelled:
            return self.abandoned(step)
        error = outcome.error
        if error is None:
            try:
                return self._save(step, outcome) if self._read_keyed_content(step, outcome) else None
            except OptimizeError as raised:
                error = raised
            except (OSError, TypeError) as raised:
                error = StepError(f"its result cannot be stored: {raised}. Make room, or pass another `--cache-dir`.")
        if measured := self._unjudged.get(step.id):
            error = type(error)(f"{step.where}: {error}")
            return replace(measured, status="failed", verdict=None, error=error, log=self._log(step))
        fingerprint = self.store.fingerprint(step, self._inputs(step))
        key, notes = digests.of_value(fingerprint), outcome.context.notes
        error = type(error)(f"{step.id} failed: {error}")
        return Result("failed", key, outcome.seconds, fingerprint, notes=notes, error=error, log=self._log(step))

    def _save(self, step: Step, outcome: Outcome) -> Result:
        if (result := self._unjudged.get(step.id)) is None:
            return self.store.save(step, self._inputs(step), outcome)
        if outcome.verdict is None:
            raise StepError(f"the `judge` of the pass `{step.name}` returned no Verdict.")
        result.verdict = outcome.verdict
        self.store.save_verdict(step, result, self._artifacts_to_judge(step, result))
        return result

    def finish(self, step: Step, result: Result) -> bool:
        """Record `result`. Returns False for a gate whose verdict is not in the cache: it needs one more job."""
        if result.done and not self.awaits_verdict(step):
            self.store.remember(step, result)
            if step.definition.judge:
                result.verdict = self.store.find_verdict(step, result, self._artifacts_to_judge(step, result))
                if result.verdict is None:
                    self._unjudged[step.id] = result
                    return False
        self.results[step.id] = result
        if result.status == "failed":
            failed = [name for name, other in self.results.items() if other.status == "failed"]
            for name in needless_steps.find_needless(self.steps, failed):
                self._needless.setdefault(name, f"{step.id} failed")
        return True

    def _artifacts_to_judge(self, step: Step, result: Result) -> dict[str, Artifact]:
        """Return what a gate is judged on: its outputs, and the nearest artifact of each kind that it was made from."""
        found = dict(result.outputs)
        for name in ancestors(step.id, self.steps):
            found = self._inputs(self.steps[name]) | found
        return found
