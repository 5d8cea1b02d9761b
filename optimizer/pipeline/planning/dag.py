"""Turns a recipe's entries into steps: one for each target where that matters, and the steps that they imply."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from optimizer.api import Implied, Setting, Uses
from optimizer.errors import InputError
from optimizer.options import Options, usercode
from optimizer.pipeline.planning.steps import Link, Step, gates_of
from optimizer.recipe import registry
from optimizer.recipe.chain import Chain, in_order
from optimizer.recipe.document import dotted
from optimizer.recipe.parse import Entry, Recipe, free_id
from optimizer.system.targets import Target

_GATE, _BASELINE_GATE = "parity", "regression"


def plan_steps(recipe: Recipe, diagnosis: str | None = None) -> dict[str, Step]:
    """Every step by id, each after those that it waits for. Those to diagnose get the data set `diagnosis`."""
    planner = _Planner(_with_default_gates(recipe), diagnosis)
    for entry in planner.chain.order:
        planner.expand(entry)
    steps = planner.steps
    if not any("engine" in step.definition.gives for step in steps.values()):
        names = ", ".join(target.name for target in recipe.targets)
        raise recipe.document.error(
            ("passes",), f" builds no engine for {names}. Add `build`, or check the `target` filters."
        )
    for step in steps.values():
        if step.definition.gathers or step.definition.awaits_gates:
            step.after = [gate.id for link in step.inputs.values() for gate in gates_of(link.step, steps)]
    return {name: steps[name] for name in in_order({name: list(step.waits_for) for name, step in steps.items()})}


def _with_default_gates(recipe: Recipe) -> Recipe:
    """Nothing unproven ships: an engine gets the default gates for each target that has none."""
    chain, entries = Chain(recipe), dict(recipe.entries)
    builds = [entry for entry in chain.order if "engine" in entry.definition.gives and not entry.definition.gathers]
    for entry, gate in product(builds, [_GATE, *[_BASELINE_GATE] * bool(recipe.baseline)]):
        written = [(other, chain.giver(other, "engine")) for other in chain.order if other.name == gate]
        # What is selected is what goes to production, so a comparison after `select` stands for all.
        own = [g for g, giver in written if giver is entry or (gate != _GATE and giver and giver.definition.gathers)]
        if bare := [t.name for t in chain.targets[entry.id] if not any(t in chain.targets[g.id] for g in own)]:
            name = free_id(gate, set(entries))
            entries[name] = Entry(name, gate, registry.get(gate).options(), (entry.id,), tuple(bare), entry.place)
    return replace(recipe, entries=entries)


class _Planner:
    def __init__(self, recipe: Recipe, diagnosis: str | None) -> None:
        self.recipe, self.chain = recipe, Chain(recipe)
        self.steps: dict[str, Step] = {}
        self._implied: list[Step] = []
        self._diagnosis = diagnosis
        gates = (entry for entry in recipe.entries.values() if entry.name == _GATE)
        self._gated = frozenset(getattr(entry.options, "data", "") for entry in gates)

    def _link(self, giver: Entry, kind: str, target: Target | None) -> Link:
        return Link(giver.id if giver.id in self.steps or target is None else f"{giver.id}@{target.name}", kind)

    def expand(self, entry: Entry) -> None:
        definition, targets = entry.definition, self.chain.targets[entry.id]
        if not targets:
            return
        givers = [self.chain.giver(entry, kind) for kind in (*definition.takes, *definition.may_take)]
        fans_out = definition.per_target or any(giver and giver.id not in self.steps for giver in givers)
        for target in targets if fans_out and not definition.gathers else [None]:
            step = self._step(entry, entry.name, self._options(entry), target, {})
            step.timeout, step.cpus = entry.timeout, entry.cpus
            step.id = entry.id if target is None else f"{entry.id}@{target.name}"
            self.steps[step.id] = step

    def _options(self, entry: Entry) -> Options:
        if entry.definition.inherit is None:
            return entry.options
        gates = [other for other in self.chain.order if other.name == _GATE]
        own = [gate for gate in gates if self.chain.giver(gate, "engine") is self.chain.giver(entry, "engine")]
        inherited: Options = entry.definition.inherit(entry.options, (own or gates)[0].options)
        return inherited

    def _step(self, entry: Entry, name: str, options: Options, target: Target | None, known: dict[str, Link]) -> Step:
        """A step at `entry`'s place in the chain. `known` holds inputs that are already settled."""
        definition, document = registry.get(name), self.recipe.document
        engines = [self._link(giver, "engine", target).step for giver in self.chain.givers(entry.needs, "engine")]
        deferred = any(self.steps[engine].uses.deferred for engine in engines if engine in self.steps)
        kinds = {kind for other in self.recipe.entries.values() for kind in other.definition.gives}
        upstream = {kind: found[0].options for kind in kinds if (found := self.chain.givers(entry.needs, kind))}
        setting = Setting(
            self.recipe.folder,
            self.recipe.model,
            self.recipe.data,
            self.recipe.targets,
            target,
            upstream,
            deferred,
            self._gated,
            self.recipe.name,
            self.recipe.baseline,
            next(iter(engines), ""),
        )
        place = ("model",) if name == "export" else entry.place
        try:
            uses = definition.prepare(options, setting) if definition.prepare else Uses()
        except InputError as error:
            raise document.error(place, f": {error}") from error
        if self._diagnosis and definition.diagnose:
            uses = replace(uses, data={"diagnosis": self._diagnosis})
        readers = [tool for data in uses.data.values() for tool in self.recipe.data[data].packages]
        uses = replace(uses, tools=[*uses.tools, *readers])
        inputs = self._gathered(entry) if definition.gathers else {}
        for kind in (*definition.takes, *uses.takes, *definition.may_take):
            if kind in known:
                inputs[kind] = known[kind]
            elif giver := self.chain.giver(entry, kind):
                inputs[kind] = self._link(giver, kind, target)
            elif kind in (*definition.takes, *uses.takes):
                sources = [n for n in registry.names() if kind in registry.get(n).gives and not registry.get(n).gathers]
                raise document.error(
                    entry.place, f" takes the {kind} of an earlier entry. Put `{sources[0]}` before it."
                )
        # A gate judges an engine by what that engine was built from, whatever stands between them.
        built = self.steps[inputs["engine"].step].inputs if "engine" in inputs else {}
        settled = {kind: link for kind, link in (known | built).items() if kind == "profiles"}
        for kind, implied in uses.implied.items():
            inputs[kind] = Link(self._imply(entry, implied, target, settled), kind)
        for role, data in uses.data.items():
            if staging := self.recipe.data[data].staging():
                inputs[f"data:{role}"] = Link(self._imply(entry, staging, None, {}, data), "samples")
        step = Step("", name, options, uses, target, inputs, f"{document.line(place)}: {dotted(place)}")
        if deferred and "engine" in inputs and not definition.awaits_gates:
            if not self.recipe.store_samples:
                raise document.error(("store_samples",), ": `validate: deferred` has to publish samples. Remove one.")
            if not definition.replayable or usercode.named_in(options):
                problem = " cannot be replayed on another host, and its engine has `validate: deferred`. Remove one."
                raise document.error(entry.place, problem)
            step.deferred = True
        return step

    def _gathered(self, entry: Entry) -> dict[str, Link]:
        givers = [giver for need in entry.needs for giver in self.chain.givers([need], "engine")]
        targets = self.chain.targets[entry.id]
        links = [self._link(g, "engine", t) for g in givers for t in self.chain.targets[g.id] if t in targets]
        if not links:
            raise self.recipe.document.error(entry.place, " has no engines to choose from. List them in `needs`.")
        if waiting := [link.step for link in links if self.steps[link.step].uses.deferred]:
            raise self.recipe.document.error(entry.place, f" cannot time {waiting[0]}, which has `validate: deferred`.")
        return {link.step: link for link in links}

    def _imply(
        self, entry: Entry, implied: Implied, target: Target | None, known: dict[str, Link], label: str = ""
    ) -> str:
        definition = registry.get(implied.name)
        step = self._step(entry, implied.name, implied.options or definition.options(), target, known)
        if not definition.per_target and not any(self.steps[link.step].target for link in step.inputs.values()):
            step.target = None
        for other in self._implied:
            if all(getattr(other, part) == getattr(step, part) for part in ("name", "options", "inputs", "target")):
                return other.id
        suffix = "" if step.target is None else f"@{step.target.name}"
        taken = {name.removesuffix(suffix) for name in self.steps} | self.recipe.entries.keys()
        step.id = free_id(f"{implied.name}-{label}" if label else implied.name, taken) + suffix
        step.timeout = entry.timeout
        self._implied.append(step)
        self.steps[step.id] = step
        return step.id
