"""Turns a recipe's entries into steps: one for each target where that matters, and the steps that they imply."""

from dataclasses import replace
from functools import partial
from typing import Any

from optimizer.api import Implied, Pass, Setting, Uses, job_name
from optimizer.core.options import Options, paths_in, usercode
from optimizer.core.options.implied import ForData
from optimizer.core.system.targets import Target
from optimizer.pipeline.planning.stages import plan_stages
from optimizer.pipeline.planning.steps import Link, Step, ancestors, gates_of
from optimizer.recipe import gates, registry
from optimizer.recipe.chain import Chain, topological_sort
from optimizer.recipe.defaults import ACCURACY_GATE, BASELINE_GATE, TASK
from optimizer.recipe.document import format_place
from optimizer.recipe.entries import Entry, unique_id
from optimizer.recipe.parse import Recipe
from optimizer.runtime import InputError

# The inputs that are already decided, by kind. None is one that the step goes without.
KnownInputs = dict[str, Link | None]


def plan_steps(recipe: Recipe, diagnosis: str | None = None) -> dict[str, Step]:
    """Return the steps by id, each after those that it waits for. Those to diagnose get the data set `diagnosis`."""
    plan_model = partial(_plan_model, diagnosis=diagnosis)
    steps = plan_stages(recipe, plan_model) if recipe.stages else plan_model(recipe)
    return {name: steps[name] for name in topological_sort({name: s.waits_for for name, s in steps.items()})}


def _plan_model(recipe: Recipe, diagnosis: str | None) -> dict[str, Step]:
    planner = _Planner(gates.with_all_gates(recipe), diagnosis)
    for entry in planner.chain.order:
        planner.add_steps(entry)
    steps = planner.steps
    if not any("engine" in step.definition.gives for step in steps.values()):
        names = ", ".join(target.name for target in recipe.targets)
        raise recipe.document.error(("passes",), f" builds no engine for {names}. Add `build`, or check each `target`.")
    taken = {link.step for step in steps.values() if "engine" in step.definition.gives for link in step.inputs.values()}
    for step in steps.values():
        if "fold" in step.definition.gives and step.id not in taken:
            raise InputError(f"{step.where}: no `build` follows it, so it folds nothing. Put it before one.")
        if step.definition.gathers or step.definition.awaits_gates:
            step.after = [gate.id for link in step.inputs.values() for gate in gates_of(link.step, steps)]
        elif step.instead_of:
            step.after = [gate.id for gate in gates_of(step.instead_of, steps)]
    for link in (link for step in steps.values() if step.definition.gathers for link in step.inputs.values()):
        _judge_accuracy_first(gates_of(link.step, steps), steps)
    return steps


def _judge_accuracy_first(judging: list[Step], steps: dict[str, Step]) -> None:
    """Make a candidate's timings and its comparison with the baseline wait for `parity`, and be skipped if it fails."""
    first = [gate.id for gate in judging if gate.name == ACCURACY_GATE]
    for gate in (gate for gate in judging if gate.uses.alone or gate.name == BASELINE_GATE):
        gate.after += [name for name in first if name not in gate.after and gate.id not in ancestors(name, steps)]


class _Planner:
    def __init__(self, recipe: Recipe, diagnosis: str | None) -> None:
        self.recipe, self.chain = recipe, Chain(recipe)
        self.steps: dict[str, Step] = {}
        self._implied: list[Step] = []
        self._diagnosis = diagnosis
        self._gated = gates.gated_data(recipe)

    def _link(self, entry: Entry, kind: str, target: Target | None) -> Link:
        return Link(entry.id if entry.id in self.steps or target is None else f"{entry.id}@{target.name}", kind)

    def add_steps(self, entry: Entry) -> None:
        definition, targets = entry.definition, self.chain.targets[entry.id]
        if not targets:
            return
        producers = [
            self.chain.producer(entry, kind) for kind in (*definition.takes, *definition.may_take) if kind != "job"
        ]
        fans_out = definition.per_target or any(producer and producer.id not in self.steps for producer in producers)
        for target in targets if fans_out and not definition.gathers else [None]:
            step = self._make_step(entry, entry.name, entry.options, target, {})
            step.timeout, step.cpus = entry.timeout, entry.cpus
            step.id = entry.id if target is None else f"{entry.id}@{target.name}"
            if entry.instead_of:
                step.instead_of = self._link(self.recipe.entries[entry.instead_of], "engine", target).step
            self.steps[step.id] = step

    def _setting(self, entry: Entry, target: Target | None) -> Setting:
        recipe = self.recipe
        builds = self.chain.producers(entry.needs, "engine")
        engines = [self._link(build, "engine", target).step for build in builds]
        kinds = {kind for other in recipe.entries.values() for kind in other.definition.gives}
        return Setting(
            folder=recipe.folder,
            model=recipe.model,
            data=recipe.data,
            targets=recipe.targets,
            target=target,
            upstream={kind: found[0].options for kind in kinds if (found := self.chain.producers(entry.needs, kind))},
            deferred=any(self.steps[engine].uses.deferred for engine in engines if engine in self.steps),
            gated_data=self._gated,
            name=recipe.name,
            baseline=recipe.baseline,
            engine=next(iter(engines), ""),
            accuracy_gates=self._accuracy_gates(builds, target),
            task=recipe.task,
            guesses=gates.may_guess_preprocessing(recipe),
            tensors=any(other.traits.reads_tensors for other in recipe.entries.values()),
            formats=frozenset(filter(None, (other.traits.package_format for other in recipe.entries.values()))),
        )

    def _accuracy_gates(self, builds: list[Entry], target: Target | None) -> int:
        """Return how many different gates may judge the accuracy of what these give, before a selection or after it."""
        found = set()
        for gate in (entry for entry in self.recipe.entries.values() if entry.traits.gated_data):
            judged = self.chain.producers(gate.needs, "engine")
            related = judged == builds or any(entry.definition.gathers for entry in (*judged, *builds))
            if related and target in (None, *self.chain.targets[gate.id]):
                found.add(repr(gate.options))
        return len(found)

    def _make_step(self, entry: Entry, name: str, options: Options, target: Target | None, known: KnownInputs) -> Step:
        """Return a step of the pass `name`, with the inputs that it would have at `entry`'s place in the chain."""
        definition, document = registry.get(name), self.recipe.document
        setting = self._setting(entry, target)
        place = (*self.recipe.place, "model") if "original" in definition.gives else entry.place
        try:
            uses = definition.prepare(options, setting) if definition.prepare else Uses()
        except InputError as error:
            raise document.error(place, f": {error}") from error
        if self._diagnosis and definition.diagnose:
            uses = replace(uses, data={"diagnosis": self._diagnosis, "validation": setting.judged_data})
        readers = [tool for data in uses.data.values() for tool in self.recipe.data[data].packages]
        uses = replace(uses, tools=[*uses.tools, *readers])
        inputs = self._inputs(entry, definition, uses, target, known)
        step = Step("", name, options, uses, target, inputs, where=f"{document.line(place)}: {format_place(place)}")
        if setting.deferred and "engine" in inputs and not definition.awaits_gates:
            self._defer(step, entry)
        return step

    def _inputs(
        self, entry: Entry, definition: Pass[Any], uses: Uses, target: Target | None, known: KnownInputs
    ) -> dict[str, Link]:
        inputs = self._candidate_engines(entry) if definition.gathers else {}
        required = (*definition.takes, *uses.takes)
        for kind in (*required, *definition.may_take):
            if kind in known:
                if link := known[kind]:
                    inputs[kind] = link
            elif kind == "job" and "engine" in inputs:
                if job := self._job_of(inputs["engine"]):
                    inputs[kind] = job
            elif producer := self.chain.producer(entry, kind):
                inputs[kind] = self._link(producer, kind, target)
            elif kind in required:
                sources = [n for n in registry.names() if kind in registry.get(n).gives and not registry.get(n).gathers]
                problem = f" takes the {kind} of an earlier entry. Put `{sources[0]}` before it."
                raise self.recipe.document.error(entry.place, problem)
        if "statistics" in inputs and "model" in inputs and "statistics" not in known:
            inputs["statistics"] = self._fresh_statistics(entry, target, inputs["statistics"], inputs["model"])
        # A gate judges an engine by what that engine was built from, whatever stands between them.
        built = self.steps[inputs["engine"].step].inputs if "engine" in inputs else {}
        inherited: KnownInputs = {kind: link for kind, link in (known | built).items() if kind == "profiles"}
        if "model" in built:
            inherited["fold"] = built.get("fold")
        for kind, implied in uses.implied.items():
            inputs[kind] = Link(self._add_implied(entry, implied, target, inherited), kind)
        for role, data in uses.data.items():
            if staging := self.recipe.data[data].staging():
                inputs[f"data:{role}"] = Link(self._add_implied(entry, staging, None, {}, label=data), "samples")
            if self.recipe.data[data].raw and "task" not in definition.gives:
                judged = min(self._gated & self.recipe.data.keys(), default=data)
                task = Implied(TASK, ForData(data=judged))
                inputs["data:preprocessing"] = Link(self._add_implied(entry, task, None, {}), "preprocessing")
        return inputs

    def _fresh_statistics(self, entry: Entry, target: Target | None, statistics: Link, model: Link) -> Link:
        """Return `statistics`, or those of a repeat of their step if a pass may have changed the model since."""
        measuring = self.steps[statistics.step]
        measured = measuring.inputs.get("model")
        while model != measured and self.steps[model.step].definition.keeps_statistics:
            model = self.steps[model.step].inputs["model"]
        if measured is None or model == measured or model.step == measuring.id:
            return statistics
        again = Implied(measuring.name, measuring.options)
        earlier = self._last_valid_statistics(measuring, model)
        known: KnownInputs = {**measuring.inputs, "model": model}
        return Link(self._add_implied(entry, again, target, known, label="again", more_inputs=earlier), "statistics")

    def _last_valid_statistics(self, measuring: Step, model: Link) -> dict[str, Link]:
        """Return the nearest ancestor of `model` that has valid statistics, and those statistics, as inputs."""
        measured = measuring.inputs["model"]
        while model != measured and "model" in (producer := self.steps[model.step]).inputs:
            used = producer.inputs.get("statistics")
            if used and producer.definition.keeps_statistics and self.steps[used.step].options == measuring.options:
                return {"earlier_statistics": used, "earlier_model": model}
            model = producer.inputs["model"]
        return {"earlier_statistics": Link(measuring.id, "statistics"), "earlier_model": measured}

    def _defer(self, gate: Step, entry: Entry) -> None:
        """Mark `gate` to run on another host, which will have its options and its input artifacts and nothing else."""
        document, definition = self.recipe.document, gate.definition
        if self.recipe.store_samples is False:
            raise document.error(("store_samples",), ": `validate: deferred` has to publish samples. Remove one.")
        uses = gate.uses
        read_here = uses.data or uses.files or uses.facts or paths_in(gate.options, without=definition.unkeyed)
        if not definition.replayable or usercode.named_in(gate.options) or read_here:
            problem = " cannot be replayed on another host, and its engine has `validate: deferred`. Remove one."
            raise document.error(entry.place, problem)
        gate.deferred = True

    def _candidate_engines(self, entry: Entry) -> dict[str, Link]:
        """Return the engines that a selection chooses from, by step id."""
        producers = [producer for need in entry.needs for producer in self.chain.producers([need], "engine")]
        targets = self.chain.targets[entry.id]
        links = [self._link(g, "engine", t) for g in producers for t in self.chain.targets[g.id] if t in targets]
        if not links:
            raise self.recipe.document.error(entry.place, " has no engines to choose from. List them in `needs`.")
        if waiting := [link.step for link in links if self.steps[link.step].uses.deferred]:
            raise self.recipe.document.error(entry.place, f" cannot time {waiting[0]}, which has `validate: deferred`.")
        jobs = {job_name(link.step): job for link in links if (job := self._job_of(link))}
        return {link.step: link for link in links} | jobs

    def _job_of(self, engine: Link) -> Link | None:
        """Return the last job that has been planned for this very engine, on whichever branch, if there is one."""
        for step in reversed(self.steps.values()):
            if "job" in step.definition.gives and (step.id == engine.step or step.inputs.get(engine.kind) == engine):
                return Link(step.id, "job")
        return None

    def _add_implied(
        self,
        entry: Entry,
        implied: Implied,
        target: Target | None,
        known: KnownInputs,
        *,
        label: str = "",
        more_inputs: dict[str, Link] | None = None,
    ) -> str:
        """Add a step that `entry` needs and the recipe does not name, unless an equal one exists. Return its id."""
        definition = registry.get(implied.name)
        step = self._make_step(entry, implied.name, implied.options or definition.options(), target, known)
        step.inputs |= more_inputs or {}
        if not definition.per_target and not any(self.steps[link.step].target for link in step.inputs.values()):
            step.target = None
        for other in self._implied:
            if all(getattr(other, part) == getattr(step, part) for part in ("name", "options", "inputs", "target")):
                return other.id
        suffix = "" if step.target is None else f"@{step.target.name}"
        taken = {name.removesuffix(suffix) for name in self.steps} | self.recipe.entries.keys()
        step.id = unique_id(f"{implied.name}-{label}" if label else implied.name, taken) + suffix
        step.timeout = entry.timeout
        self._implied.append(step)
        self.steps[step.id] = step
        return step.id
