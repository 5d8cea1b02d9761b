"""Joins the steps of each of a recipe's `stages` into one DAG, and adds those that run several stages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from optimizer.api import Setting, Uses, job_name, stage_input
from optimizer.core.options import Options
from optimizer.core.system.targets import Target
from optimizer.data.crops import CROPS, CropsOptions
from optimizer.evaluation.metrics import Metrics
from optimizer.frameworks.model_files import ModelFiles
from optimizer.pipeline.planning.steps import Link, Step
from optimizer.recipe import registry, stages
from optimizer.recipe.defaults import ACCURACY_GATE, BASELINE_GATE
from optimizer.recipe.parse import Recipe, Stage

CHAIN = "chain"
_COMBINE, _CHAIN_REGRESSION = "combine", "chain-regression"


def _renamed(step: Step, stage: Stage) -> Step:
    """Return the step with the stage's name before each id, and with its data sets by the whole recipe's names."""

    def own(name: str) -> str:
        return f"{stage.role.name}.{name}"

    def key(name: str, link: Link) -> str:
        """A selection's inputs are named by ids."""
        if not step.definition.gathers:
            return name
        return own(name) if link.kind == "engine" else job_name(own(name.removeprefix(job_name(""))))

    return replace(
        step,
        id=own(step.id),
        stage=stage.role.name,
        inputs={key(name, link): Link(own(link.step), link.kind) for name, link in step.inputs.items()},
        after=list(map(own, step.after)),
        instead_of=step.instead_of and own(step.instead_of),
        uses=replace(step.uses, data={role: stage.data_names[name] for role, name in step.uses.data.items()}),
    )


class _ChainPlanner:
    def __init__(self, recipe: Recipe, steps: dict[str, Step]) -> None:
        self._recipe, self.steps = recipe, steps
        self._roles = [stage.role for stage in recipe.stages]
        self._names = [role.name for role in self._roles]

    def _of(self, stage: str, name: str | None = None) -> list[Step]:
        return [step for step in self.steps.values() if step.stage == stage and name in (None, step.name)]

    def _links(self, stage: str, *kinds: str) -> dict[str, Link]:
        """Return the stage's first artifact of each kind that it has, as inputs of a step that runs several."""
        givers = {kind: [step.id for step in self._of(stage) if kind in step.definition.gives] for kind in kinds}
        return {stage_input(kind, stage): Link(ids[0], kind) for kind, ids in givers.items() if ids}

    def _setting(self, target: Target | None) -> Setting:
        recipe = self._recipe
        return Setting(recipe.folder, recipe.model, recipe.data, recipe.targets, target, {}, baseline=recipe.baseline)

    def _add(
        self, id: str, name: str, options: Options, inputs: dict[str, Link], target: Target | None = None, **facts: Any
    ) -> Step:
        prepare, document = registry.get(name).prepare, self._recipe.document
        where = f"{document.line(('stages',))}: stages"
        uses = prepare(options, self._setting(target)) if prepare else Uses()
        uses = replace(uses, facts={**uses.facts, "stages": self._roles, **facts})
        id += f"@{target.name}" if target else ""
        self.steps[id] = Step(id, name, options, uses, target, inputs, where, stage=self._names[0])
        return self.steps[id]

    def _exact_models(self, count: int) -> dict[str, Link]:
        """Return what runs the first so many stages in FP32."""
        links: dict[str, Link] = {}
        for name in self._names[:count]:
            links |= self._links(name, "original", "task", "preprocessing")
        return links

    def link_crops(self) -> None:
        """Give each later stage's `crops` the stages before it, and the whole images."""
        for number, name in enumerate(self._names):
            for step in self._of(name, CROPS):
                assert isinstance(step.options, CropsOptions)
                task, files = (own := self._recipe.stages[number].recipe).task, ModelFiles(own.model, own.folder)
                classes = getattr(task, "labels", ()) or files.classes()
                facts = {"stages": self._roles[: number + 1], "task": task and task.name, "classes": classes}
                step.uses = replace(step.uses, data={"images": step.options.data}, facts=facts)
                step.inputs = self._exact_models(number) | self._links(name, "original")

    def _selection(self, stage: str) -> Step | None:
        return next(reversed(self._of(stage, "select")), None)

    def _final_engines(self) -> Iterable[tuple[Target | None, list[Step]]]:
        """Yield each chain's target, and the step that gives each of its stages' engines."""
        document, selections = self._recipe.document, list(map(self._selection, self._names))
        if all(selections):
            yield None, list(filter(None, selections))
            return
        if any(selections):
            raise document.error(("stages",), ": some end in `select`, and others do not. Give it to all, or to none.")
        for target in self._recipe.targets:
            builds = [[s for s in self._of(name) if s.builds_engine and s.target == target] for name in self._names]
            for number, own in enumerate(builds):
                if len(own) != 1 and any(builds):
                    problem = (
                        f" builds {len(own)} engines for {target.name}. Build one, or choose with `select` or `goal`."
                    )
                    raise document.error(("stages", number), problem)
            yield from [(target, [own[0] for own in builds])] if any(builds) else ()

    def _engine_links(self, engines: Sequence[Step]) -> dict[str, Link]:
        links: dict[str, Link] = {}
        for name, engine in zip(self._names, engines, strict=True):
            own = Link(engine.id, "engine")
            links |= {stage_input("engine", name): own} | self._links(name, "task", "fold")
            for step in self._of(name):
                if "job" in step.definition.gives and (step is engine or step.inputs.get("engine") == own):
                    links[stage_input("job", name)] = Link(step.id, "job")
        return links

    def _written(self, name: str) -> list[Any]:
        """Return the options of the recipe's own entries of this pass."""
        return [entry.options for entry in self._recipe.shared_entries if entry.name == name]

    def _accuracy_options(self) -> dict[str, Any]:
        if goal := self._recipe.goal:
            return {"metrics": stages.chain_metrics(goal.metrics), "within": goal.drop}
        written = self._written(ACCURACY_GATE)
        found = {key: value for options in written for key, value in options if key in options.model_fields_set}
        limits = Metrics.of(limit for options in written if options.metrics for limit in options.metrics.each())
        return found | {"metrics": stages.chain_metrics(limits), "postprocess": None, "reference": None}

    def _add_choice(
        self, selections: Sequence[Step], gate: Options, regression: Options | None, reference: Link
    ) -> None:
        """Have one step choose for all the stages, so that each selection only takes what that has chosen."""
        inputs, candidates = {"reference": reference}, {}
        for name, step in zip(self._names, selections, strict=True):
            inputs |= step.inputs | self._links(name, "task", "fold")
            candidates[name] = [key for key, link in step.inputs.items() if link.kind == "engine"]
        options = registry.get(_COMBINE).options.model_construct(
            gate=gate, aim=selections[0].options, regression=regression
        )
        combine = self._add(_COMBINE, _COMBINE, options, inputs, candidates=candidates)
        combine.after = [gate for step in selections for gate in step.after]
        for step in selections:
            step.inputs["choice"] = Link(combine.id, "choice")

    def _regression_options(self, gate: Options) -> Any:
        definition = registry.get(_CHAIN_REGRESSION)
        assert definition.inherit is not None
        written: Any = next(iter(self._written(BASELINE_GATE)), definition.options())
        if written.metrics:
            written = written.model_copy(update={"metrics": stages.chain_metrics(written.metrics)})
        return definition.inherit(written, gate)

    def _add_regression(self, options: Options, inputs: dict[str, Link], target: Target | None) -> None:
        """The first stage's own gate judges what it finds, and leaves time and size to this one."""
        self._add(_CHAIN_REGRESSION, _CHAIN_REGRESSION, options, inputs, target)
        for step in self._of(self._names[0], BASELINE_GATE):
            step.options = step.options.model_copy(update={"max_slowdown": None, "max_growth": None})

    def _link_packages(self) -> None:
        (primary,) = self._links(self._names[0], "task").values()
        for number, role in enumerate(self._roles):
            for step in self._of(role.name, "package"):
                facts = replace(step.uses.facts, stage=number, only=role.only)
                if number and "name" not in step.options.model_dump(exclude_none=True):
                    facts = replace(facts, name=f"{facts.name}-{role.name}")
                step.uses = replace(step.uses, facts=facts)
                step.inputs |= {"primary": primary}

    def _add_reference(self, id: str, data: str) -> Link:
        """Add the step that gives the results of all the FP32 models together."""
        step = self._add(id, CROPS, CropsOptions(data=data), self._exact_models(len(self._names)), whole=True)
        step.uses = replace(step.uses, data={"images": data})
        return Link(step.id, "samples")

    def add_gates(self) -> None:
        if deferred := next((step for step in self.steps.values() if step.uses.deferred), None):
            raise self._recipe.document.error(
                ("stages",), f" are judged together here, so {deferred.id} cannot be deferred."
            )
        gate: Any = registry.get(CHAIN).options.model_construct(**self._accuracy_options())
        reference = self._add_reference("reference", gate.data)
        regression = self._regression_options(gate) if self._recipe.baseline else None
        apart = (
            regression and regression.data != gate.data and self._add_reference("reference-regression", regression.data)
        )
        for target, engines in self._final_engines():
            if target is None:
                self._add_choice(engines, gate, None if apart else regression, reference)
            first, links = Link(engines[0].id, "engine"), self._engine_links(engines)
            self._add(CHAIN, CHAIN, gate, links | {"engine": first, "reference": reference}, target)
            if regression:
                self._add_regression(regression, links | {"engine": first, "reference": apart or reference}, target)
            for step in self._of(self._names[0], "benchmark"):
                if step.inputs["engine"] == first:
                    step.inputs |= links
                    step.uses = replace(step.uses, facts={**step.uses.facts, "stages": self._roles})
        self._link_packages()


def plan_stages(recipe: Recipe, plan_model: Callable[[Recipe], dict[str, Step]]) -> dict[str, Step]:
    """Return the steps by id, in no order. `plan_model` plans a recipe of one model."""
    steps: dict[str, Step] = {}
    for number, stage in enumerate(recipe.stages):
        own = replace(stage.recipe, targets=recipe.targets, baseline=None if number else recipe.baseline)
        steps |= {(renamed := _renamed(step, stage)).id: renamed for step in plan_model(own).values()}
    planner = _ChainPlanner(recipe, steps)
    planner.link_crops()
    planner.add_gates()
    return planner.steps
