"""`task`: recognises what the model does, and stores all that takes a raw item to its result.

It gives "task", a `Processor` for gates and for the release, and "preparation", the options that data sets get where
they leave them out. The second is apart so that a new threshold in `task:` calibrates nothing again.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from optimizer.api import MODEL, Context, Pass, Setting, Uses
from optimizer.data import PREPARATIONS, DataSet, Preparation, preparation_of
from optimizer.data.preprocessing import Preprocessing
from optimizer.errors import InputError
from optimizer.frameworks.companions import Companions
from optimizer.metrics.processor import Processor
from optimizer.metrics.task import Certainty, Clues, Task, task_named, task_names
from optimizer.options.implied import ForData
from optimizer.recipe import registry
from optimizer.tensors.arrays import Array, Feed


@dataclass(frozen=True)
class TaskFacts:
    model: str
    # None if it is to be recognised. Its name is here for the key, as is the digest of third parties' tasks.
    task: Task | None
    name: str | None
    code: str
    # Whether a task may choose how images are prepared.
    guesses: bool
    for_deepstream: bool = False


def prepare(options: ForData, setting: Setting) -> Uses:
    task = setting.task
    facts = TaskFacts(
        setting.model,
        task,
        task.name if task else None,
        registry.tasks_code(),
        setting.guesses,
        "deepstream" in setting.formats,
    )
    return Uses(data={"validation": setting.data_set(options.data)}, facts=facts, local=True)


def _labels(data: DataSet, context: Context[TaskFacts]) -> Array | None:
    try:
        return data.some_labels(context.inputs["original"].inputs)
    except InputError:
        # The checks before the long steps report it, with every other fault of the data.
        return None


def _preparation(data: DataSet, files: Companions, context: Context[TaskFacts]) -> Preparation:
    """The one that the engine is validated with. For data that is prepared already, the model's own."""
    if data.raw:
        return preparation_of(data)
    offered = (kind.for_model(files, context.inputs["original"].inputs) for kind in PREPARATIONS.values())
    return next(filter(None, offered))


def _clues(data: DataSet, files: Companions, items: str, context: Context[TaskFacts]) -> Clues:
    original, model = context.inputs["original"], context.load_model("original")

    def run_trial() -> Feed:
        from optimizer.tensors import trials

        if original.model.opaque:
            return {}
        found = trials.find(original.folder / MODEL, original.inputs, original.model.example)
        return found[1] if found else {}

    producers = {value.name or "": value.producer() for value in model.graph.outputs}
    return Clues(
        inputs=original.inputs,
        outputs=original.model.outputs,
        metadata=dict(model.metadata_props),
        last_operators={name: node.op_type if node else "" for name, node in producers.items()},
        files=files,
        items=items,
        labels=_labels(data, context),
        classes=data.class_names(),
        annotated=data.annotated,
        grouped=getattr(data, "group", None) is not None,
        run_trial=run_trial,
        raw=data.raw,
        paired=data.paired,
        tokenizer=next((path for path in getattr(data, "vocabulary", ()) if path.name == "tokenizer.json"), None),
        generation=original.model.generation,
        categories=data.categories(),
    )


def _recognised(clues: Clues) -> tuple[Task, list[str]]:
    """The model's task, and if that is not sure, all that it may be."""
    names = [name for name in task_names() if task_named(name).generates or not clues.generation]
    found = {name: task_named(name).recognise(clues) for name in names}
    choices = sorted((name for name in found if found[name]), key=lambda name: -found[name])
    best = [name for name in choices if found[name] == found[choices[0]]]
    if len(best) != 1 or found[best[0]] < Certainty.LIKELY:
        return Task(), choices
    return task_named(best[0])(), [] if found[best[0]] == Certainty.SURE else choices


def _doubt(task: Task, choices: list[str]) -> str:
    others = " or ".join(name for name in choices if name != task.name)
    if task.name == Task.name:
        return f"the model's task may be {others}, so its tensors alone are judged. Name one with `task:`, or `none`"
    return f"the task is taken to be {task.name}{f', and may be {others}' if others else ''}. Confirm it with `task:`"


def _spelt(settings: dict[str, Any]) -> str:
    return ", ".join(
        f"{k}: {v:.6g}" if isinstance(v, float) else f"{k}: {v if isinstance(v, str) else json.dumps(v)}"
        for k, v in settings.items()
    )


def run(options: ForData, context: Context[TaskFacts]) -> None:
    facts, data = context.facts, context.data["validation"]
    files = Companions(facts.model, context.folder)
    preparation = _preparation(data, files, context)
    clues = _clues(data, files, preparation.kind, context)
    task, choices = (facts.task, []) if facts.task else _recognised(clues)
    try:
        task = task.fitted(clues)
    except InputError as error:
        if facts.task:
            outputs = ", ".join(map(str, clues.outputs))
            raise InputError(
                f"the task `{task.name}` does not fit the model: {error}\n  Its outputs are {outputs}. "
                "Name another task, or `task: none` to judge tensors alone."
            ) from error
        context.warnings.append(f"its tensors alone are judged, although the task seems to be {task.name}: {error}")
        task, choices = Task(), []
    if choices and not data.synthetic:
        context.warnings.append(_doubt(task, choices))

    defaults = task.preparation(clues) if facts.guesses or preparation.kind != "images" else {}
    if (guess := preparation.guess(defaults, clues.inputs)) and data.raw:
        way_out = "remove `guessed`" if getattr(data, "guessed", False) else f"write it in data.{options.data}"
        context.warnings.append(
            f"the preprocessing is a guess ({_spelt(guess)}). Check it against how the model was trained, and {way_out}"
        )
    preparation = preparation.with_defaults(defaults)
    if facts.for_deepstream and isinstance(preparation, Preprocessing) and (size := preparation.frame(clues.inputs[0])):
        task = task.for_deepstream(size)
    stored = Processor(task, preparation, data.raw).store(context.output("task"))
    context.describe("task", task=stored, choices=choices, guessed=sorted(guess), code=facts.code)
    context.describe("preparation", items=preparation.kind, options=defaults)
    context.discovered |= files.looked_for


PASS = Pass(ForData, run, takes=("original",), gives=("task", "preparation"), prepare=prepare, internal=True)
