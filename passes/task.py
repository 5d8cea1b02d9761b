"""`task`: recognises what the model does, and stores all that takes a raw item to its result.

It gives "task", a `Processor` for gates and for the release, and "preprocessing", the options that data sets get where
they leave them out. The second is apart so that a new threshold in `task:` calibrates nothing again.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from optimizer.api import MODEL, Context, Pass, Setting, Uses
from optimizer.core.options.implied import ForData
from optimizer.data import DataSet
from optimizer.data.preprocessing import model_preprocessing
from optimizer.data.raw import RawDataSet
from optimizer.data.text import Text
from optimizer.frameworks.model_files import ModelFiles
from optimizer.recipe import registry
from optimizer.runtime import Array, Feed, InputError, plugins
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.preprocess.text import TOKENIZER
from optimizer.runtime.processor import Processor
from optimizer.runtime.recognition import Certainty, ModelInfo
from optimizer.runtime.tasks import Task, task_named, task_names
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tasks.none import NoTask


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
    code, for_deepstream = registry.plugin_code(plugins.TASKS), "deepstream" in setting.formats
    facts = TaskFacts(setting.model, task, task.name if task else None, code, setting.guesses, for_deepstream)
    return Uses(data={"validation": setting.data_set(options.data)}, facts=facts, local=True)


def _read_labels(data: DataSet, context: Context[TaskFacts]) -> Array | None:
    try:
        return data.some_labels(context.inputs["original"].inputs)
    except InputError:
        # The checks before the long steps report it, with every other fault of the data.
        return None


def _model_info(data: DataSet, files: ModelFiles, items: str, context: Context[TaskFacts]) -> ModelInfo:
    from calibration.graphs.graph import DATA_DEPENDENT

    original, graph = context.inputs["original"], context.load_model("original")

    def run_trial() -> Feed:
        from optimizer.core.tensors import trials

        if original.model.opaque:
            return {}
        found = trials.find(original.folder / MODEL, original.inputs, original.model.example)
        return found[1] if found else {}

    vocabulary = data.preprocessing.vocabulary if isinstance(data, Text) else ()
    producers = {value.name or "": value.producer() for value in graph.graph.outputs}
    return ModelInfo(
        inputs=original.inputs,
        outputs=original.model.outputs,
        metadata=dict(graph.metadata_props),
        last_operators={name: node.op_type if node else "" for name, node in producers.items()},
        files=files,
        items=items,
        labels=_read_labels(data, context),
        classes=data.class_names(),
        annotated=data.annotated,
        grouped=data.grouped,
        run_trial=run_trial,
        raw=data.raw,
        paired=data.paired,
        tokenizer=next((path for path in vocabulary if path.name == TOKENIZER), None),
        generation=original.model.generation,
        categories=data.categories(),
        data_dependent=any(node.op_type in DATA_DEPENDENT for node in graph.graph.all_nodes()),
    )


def _recognise(model: ModelInfo) -> tuple[Task, list[str]]:
    """Return the model's task, and if that is not sure, all that it may be."""
    names = [name for name in task_names() if task_named(name).generates or not model.generation]
    found = {name: task_named(name).recognise(model) for name in names}
    choices = sorted((name for name in found if found[name]), key=lambda name: -found[name])
    best = [name for name in choices if found[name] == found[choices[0]]]
    if len(best) != 1 or found[best[0]] < Certainty.LIKELY:
        return NoTask(), choices
    return task_named(best[0])(), [] if found[best[0]] == Certainty.SURE else choices


def _ambiguity_warning(task: Task, choices: list[str]) -> str:
    others = " or ".join(name for name in choices if name != task.name)
    if task.name == NoTask.name:
        return f"the model's task may be {others}, so its tensors alone are judged. Name one with `task:`, or `none`"
    return f"the task is taken to be {task.name}{f', and may be {others}' if others else ''}. Confirm it with `task:`"


def _format_settings(settings: dict[str, Any]) -> str:
    texts = {key: value if isinstance(value, str | float) else json.dumps(value) for key, value in settings.items()}
    return ", ".join(
        f"{key}: {text:.6g}" if isinstance(text, float) else f"{key}: {text}" for key, text in texts.items()
    )


def run(options: ForData, context: Context[TaskFacts]) -> None:
    facts, data = context.facts, context.data["validation"]
    files = ModelFiles(facts.model, context.folder)
    # For data that is arrays already, a release gets the model's own preprocessing.
    inputs = context.inputs["original"].inputs
    given = data.preprocessing if isinstance(data, RawDataSet) else model_preprocessing(files, inputs)
    model = _model_info(data, files, given.settings_type.kind, context)
    task, choices = (facts.task, []) if facts.task else _recognise(model)
    try:
        task = task.resolve_defaults(model)
    except InputError as error:
        if facts.task:
            outputs = ", ".join(map(str, model.outputs))
            raise InputError(
                f"the task `{task.name}` does not fit the model: {error}\n  Its outputs are {outputs}. "
                "Name another task, or `task: none` to judge tensors alone."
            ) from error
        context.warnings.append(f"its tensors alone are judged, although the task seems to be {task.name}: {error}")
        task, choices = NoTask().resolve_defaults(model), []
    if choices and not data.synthetic:
        context.warnings.append(_ambiguity_warning(task, choices))

    defaults = task.preprocessing_defaults(model) if facts.guesses or model.items != "images" else {}
    preprocessor = given.with_defaults(defaults).build()
    if (guess := given.guess(defaults, model.inputs)) and data.raw:
        way_out = "remove `guessed`" if dict(given).get("guessed") else f"write it in data.{options.data}"
        context.warnings.append(
            f"the preprocessing is a guess ({_format_settings(guess)}). "
            f"Check it against how the model was trained, and {way_out}"
        )
    if facts.for_deepstream and isinstance(task, Detection) and isinstance(preprocessor, ImagePreprocessor):
        task = replace(task, nvinfer=preprocessor.input_size(model.inputs[0]) or task.nvinfer)
    processor = Processor(task, preprocessor, data.raw)
    processor.save(context.output("task"))
    context.describe("task", task=processor.to_json(), choices=choices, guessed=sorted(guess), code=facts.code)
    context.describe("preprocessing", items=model.items, options=defaults)
    context.discovered |= files.looked_for


PASS = Pass(
    ForData,
    run,
    takes=("original",),
    gives=("task", "preprocessing"),
    prepare=prepare,
    unkeyed=("data",),
    internal=True,
)
