"""Everything that can be found wrong before a long step starts."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from optimizer.core.system import tools
from optimizer.data import DataSet
from optimizer.frameworks import onnx_file
from optimizer.pipeline.planning.steps import Step
from optimizer.runtime import InputError, OptimizeError
from optimizer.runtime.tensors import tensors_from_json


def _collect_errors(checks: Iterable[Callable[[], object]]) -> list[OptimizeError]:
    problems = []
    for check in checks:
        try:
            check()
        except OptimizeError as error:
            problems.append(error)
    return problems


def setup_problems(steps: Mapping[str, Step]) -> list[OptimizeError]:
    """Return the errors for packages and devices that this host lacks."""
    running = [step for step in steps.values() if not (step.deferred or step.demand)]
    problems = _collect_errors(step.uses.require for step in running if step.uses.require)
    return problems or _collect_errors(partial(tools.require, step.tools, step.id) for step in running)[:1]


def by_stage(steps: Mapping[str, Step]) -> list[dict[str, Step]]:
    """Return the steps of each model."""
    names = dict.fromkeys(step.stage for step in steps.values())
    return [{name: step for name, step in steps.items() if step.stage == stage} for stage in names]


def source_outline(steps: Mapping[str, Step]) -> dict[str, Any] | None:
    """Return the source model's inputs and outputs, if they can be had without exporting it."""
    exports = (step for step in steps.values() if "original" in step.definition.gives)
    files = [path for step in exports for path in step.uses.files.values()]
    return onnx_file.outline(files[0]) if files and files[0].suffix.lower() == ".onnx" else None


def input_problems(
    steps: Mapping[str, Step], model: Mapping[str, Any] | None, data: Mapping[str, DataSet]
) -> list[OptimizeError]:
    """Return the errors for data and options that do not fit the model. `data` holds the sets readable by now."""
    if model is None:
        return []
    inputs = tensors_from_json(model["inputs"])
    used = {name: data[name] for step in steps.values() for name in step.uses.data.values() if name in data}

    def check(step: Step) -> None:
        assert step.definition.check is not None
        try:
            step.definition.check(step.options, model, used)
        except InputError as error:
            raise InputError(f"{step.where}: {error}") from error

    problems = _collect_errors(partial(next, data_set.batches(inputs)) for data_set in used.values())
    return problems or _collect_errors(partial(check, step) for step in steps.values() if step.definition.check)
