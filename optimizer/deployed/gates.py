"""A recipe's accuracy gates, with a server in the engine's place."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from optimizer.api import Artifact, Context
from optimizer.backends.engine import BuiltEngine
from optimizer.data.raw import RawDataSet
from optimizer.deployed.probes import Deployment
from optimizer.evaluation.verdicts import Verdict
from optimizer.pipeline.caching.cache import Location
from optimizer.pipeline.plan import available_inputs
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.planning.steps import gates_of
from optimizer.pipeline.scheduler import Listener
from optimizer.recipe.parse import Recipe
from optimizer.runs import partial_run
from optimizer.runtime import InputError, suggest
from optimizer.runtime.engines import Runner
from optimizer.runtime.settings import NOT_A_SETTING


class _ServedEngine(BuiltEngine):
    deployment: Deployment = field(metadata=NOT_A_SETTING)

    def load(self) -> Runner:
        return self.deployment.client.runner(self.deployment.engine, self.deployment.name)


@dataclass(frozen=True)
class _ServedArtifact(Artifact):
    deployment: Deployment

    @cached_property
    def meta(self) -> dict[str, Any]:
        return self.deployment.entry.to_json()

    @cached_property
    def engine(self) -> BuiltEngine:
        engine = self.deployment.engine
        return _ServedEngine(**{f.name: getattr(engine, f.name) for f in fields(engine)}, deployment=self.deployment)


def run_gates(
    deployment: Deployment, recipe: Recipe, cache_dir: Location, listener: Listener | None
) -> Iterator[Verdict]:
    """Yield the verdicts on the tensors and on the raw items. Only the reference is made, and no engine is built."""
    with recipe.document.secrets.hidden_in_errors():
        steps = plan_steps(recipe)
    engine, ids = deployment.entry.id, [step.id for step in steps.values() if step.builds_engine]
    if engine not in ids:
        raise InputError(
            f"--recipe builds no `{engine}`. Give it the --target and --set of its run. {suggest(engine, ids)}"
        )
    gates = [gate for gate in gates_of(engine, steps) if gate.definition.replayable and "reference" in gate.inputs]
    if not gates:
        raise InputError(f"--recipe has no `parity` for `{engine}`. Add one.")
    needed = [link.step for gate in gates for link in gate.inputs.values() if link.step != engine]
    with partial_run(recipe, steps, needed, cache_dir=cache_dir, jobs=None, listener=listener) as plan:
        for number, gate in enumerate(gates):
            assert gate.definition.judge is not None
            inputs = available_inputs(gate, steps, plan.results)
            inputs["engine"] = _ServedArtifact(deployment.engine.folder, "", deployment)
            data = plan.data(gate)
            context = Context(
                inputs, Path(plan.scratch, f"served{number}"), data, facts=gate.uses.facts, folder=recipe.folder
            )
            gate.definition.run(gate.options, context)
            yield gate.definition.judge(gate.options, inputs | {"gate": Artifact(context.workspace / "gate", "")})
            if isinstance(samples := data.get("validation"), RawDataSet):
                yield deployment.raw_results(samples.some_items(sys.maxsize))
