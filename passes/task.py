"""`task`: recognises what the model does, and stores all that takes a raw item to its result.

It gives "task", a `Processor` for gates and for the release, and "preprocessing", the options that data sets get where
they leave them out. The second is apart so that a new threshold in `task:` calibrates nothing again.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optimizer.api import MODEL, Context, Pass, Setting, Uses
from optimizer.core.options import usercode
from optimizer.core.options.implied import ForData
from optimizer.core.system import tools
from optimizer.data import DataSet
from optimizer.data.crops import CutOut, Lines
from optimizer.data.preprocessing import PreprocessorOptions, TextOptions, model_preprocessing
from optimizer.data.raw import RawDataSet
from optimizer.evaluation.usual_preprocessing import as_yaml
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import Stated
from optimizer.frameworks.stated.tokenizer import read_chat
from optimizer.frameworks.stated.ultralytics import read_metadata
from optimizer.recipe import registry
from optimizer.runtime import Array, Feed, InputError, plugins
from optimizer.runtime.preprocess import Preprocessor
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.preprocess.text import TOKENIZER
from optimizer.runtime.processor import Processor
from optimizer.runtime.recognition import Certainty, ModelInfo, heads
from optimizer.runtime.tasks import Task, task_named, task_names
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tasks.embedding import Embedding
from optimizer.runtime.tasks.none import NoTask
from optimizer.runtime.tasks.text_orientation import TextOrientation
from passes import readings
from passes.export import model_caller
from passes.preprocessing import Settler, read_stated, still_unread

if TYPE_CHECKING:
    import onnx_ir as ir

# Outputs that are no result of their own: what a model shows of its inner steps, and a count of its boxes.
_BY_PRODUCTS = re.compile("attention|intermediate|^enc|reference|topk|^num_", re.IGNORECASE)
_ANNOTATIONS = {
    "rows": "boxes",
    "mask": "masks",
    "entities": "entities",
    "answers": "answers",
    "text": "texts",
    "role": "judgements of documents",
}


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


def _require_one_file(path: Path) -> None:
    beside = (
        name
        for name in usercode.imports(path)
        if any(path.parent.glob(f"{name}.py")) or (path.parent / name / "__init__.py").exists()
    )
    if name := next(beside, None):
        raise InputError(
            f"{path} imports `{name}` from its own folder, and a release carries only the one file. Join them."
        )


def prepare(options: ForData, setting: Setting) -> Uses:
    task = setting.task
    if isinstance(task, Detection) and task.function:
        _require_one_file(task.function.path)
    code, for_deepstream = registry.plugin_code(plugins.TASKS), "deepstream" in setting.formats
    facts = TaskFacts(setting.model, task, task.name if task else None, code, setting.guesses, for_deepstream)
    roles = {"validation": setting.data_set(options.data)}
    data = setting.data[options.data]
    if isinstance(data, RawDataSet) and not data.preprocessing.states_values:
        # Where the labels have to choose, they are not those that the gates read, if there are others.
        alike = (name for name in ("tuning", "calibration") if type(setting.data.get(name)) is type(data))
        roles |= next(({"tuning": n} for n in alike if setting.data[n].labelled or setting.data[n].annotated), {})
    builds_tokenizer = getattr(data, "kind", "text") == "text"
    has_files = bool(ModelFiles(setting.model, setting.folder).settings("config.json")) or data.raw
    used = filter(tools.version, ["transformers"] if builds_tokenizer and has_files else [])
    return Uses(data=roles, tools=list(used), facts=facts, local=True)


def _read_labels(data: DataSet, context: Context[TaskFacts]) -> tuple[Array | None, set[str]]:
    """Return some of its labels, and the keys of its annotations."""
    try:
        return data.some_labels(context.inputs["original"].inputs), data.annotation_keys()
    except (InputError, IndexError):
        # The checks before the long steps report it, with every other fault of the data.
        return None, set()


def _model_info(
    data: DataSet, files: ModelFiles, items: str, graph: ir.Model, tokenizer: Path | None, context: Context[TaskFacts]
) -> ModelInfo:
    from calibration.graphs.graph import DATA_DEPENDENT

    original, (labels, annotations) = context.inputs["original"], _read_labels(data, context)

    def run_trial() -> Feed:
        from optimizer.core.tensors import trials

        if original.model.opaque:
            return {}
        found = trials.find(original.folder / MODEL, original.inputs, original.model.example)
        return found[1] if found else {}

    def run(feed: Feed) -> Feed:
        try:
            return {} if original.model.opaque else model_caller(original)(feed)
        except InputError:
            return {}

    producers = {value.name or "": value.producer() for value in graph.graph.outputs}
    return ModelInfo(
        inputs=original.inputs,
        outputs=original.model.outputs,
        metadata=dict(graph.metadata_props),
        last_operators={name: node.op_type if node else "" for name, node in producers.items()},
        files=files,
        items=items,
        labels=labels,
        annotations=annotations,
        classes=data.class_names(),
        annotated=data.annotated,
        grouped=data.grouped,
        run_trial=run_trial,
        run=run,
        lines=isinstance(data, Lines),
        raw=data.raw,
        paired=data.paired,
        tokenizer=tokenizer,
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


def _resolve(task: Task, stated: Mapping[str, Any], model: ModelInfo, graph: ir.Model) -> Task:
    """Return the task with all its settings. It is an error if it would leave out one of the model's heads."""
    from calibration.graphs.heads import other_heads

    def outputs(task: Any) -> list[str]:
        return list(filter(None, getattr(task, "outputs", None) or [getattr(task, "output", None)]))

    resolved = replace(task, **{key: value for key, value in stated.items() if getattr(task, key) in (None, ())})
    resolved = resolved.resolve_defaults(model)
    if outputs(resolved) and not outputs(task) and not isinstance(task, Embedding):
        others = other_heads(graph, [*(used := outputs(resolved)), *getattr(resolved, "other_outputs", ())])
        aside = (heads.named_as_features, heads.is_auxiliary, _BY_PRODUCTS.search)
        if dropped := [name for name in others if not any(test(name) for test in aside)]:
            setting = f"outputs: [{', '.join(used)}]" if hasattr(task, "outputs") else f"output: {used[0]}"
            raise InputError(
                f"`predict` would drop the head `{dropped[0]}`. If you mean that, write "
                f"`task: {{name: {task.name}, {setting}}}`."
            )
    return resolved


def _choose_task(
    model: ModelInfo, stated: Mapping[str, Any], graph: ir.Model, context: Context[TaskFacts]
) -> tuple[Task, list[str]]:
    """Return the task, and if that is not sure, all that it may be."""
    named = context.facts.task
    task, choices = (named, []) if named else _recognise(model)
    if task.name == NoTask.name and Classification.name in choices and isinstance(context.data["validation"], CutOut):
        # That is what a crop's row of numbers nearly always is.
        task = Classification()
    if type(task) is Classification and heads.turns_lines(model, task.labels):
        task = TextOrientation(**vars(task))
    try:
        task = _resolve(task, stated.get(task.name, {}), model, graph)
    except InputError as error:
        if named:
            outputs = ", ".join(map(str, model.outputs))
            raise InputError(
                f"the task `{task.name}` does not fit the model: {error}\n  Its outputs are {outputs}. "
                "Name another task, or `task: none` to judge tensors alone."
            ) from error
        context.warnings.append(f"its tensors alone are judged, although the task seems to be {task.name}: {error}")
        return NoTask().resolve_defaults(model), []
    kinds = [key for key in _ANNOTATIONS if key in model.annotations]
    if kinds and task.annotations is not None and set(kinds).isdisjoint(task.annotations):
        raise InputError(
            f"the data's labels are {_ANNOTATIONS[kinds[0]]}, which cannot judge the task `{task.name}`. "
            "Give labels of the task's own kind or none, or name another task."
        )
    return task, choices


def _given_options(data: DataSet, files: ModelFiles, context: Context[TaskFacts]) -> PreprocessorOptions:
    """For data that is arrays already, a release gets the model's own preprocessing."""
    if isinstance(data, RawDataSet):
        return data.preprocessing
    return model_preprocessing(files, context.inputs["original"].inputs)


def run(options: ForData, context: Context[TaskFacts]) -> None:
    facts, data, graph = context.facts, context.data["validation"], context.load_model("original")
    files, original = ModelFiles(facts.model, context.folder), context.inputs["original"]
    given, path = _given_options(data, files, context), None
    stated, tokenizer = read_stated(given, files)
    if tokenizer and isinstance(given, TextOptions):
        (path := context.output("preprocessing") / TOKENIZER).write_bytes(tokenizer)
        given = given.with_tokenizer(tokenizer)
    model = _model_info(data, files, given.settings_type.kind, graph, path, context)
    stated |= read_chat(given.home(files)) if model.generation and isinstance(given, TextOptions) else Stated()
    stated |= read_metadata(model) if model.items == "images" else Stated()
    task, choices = _choose_task(model, stated.tasks, graph, context)
    if choices and not data.synthetic:
        context.warnings.append(_ambiguity_warning(task, choices))

    tuning = context.data.get("tuning", data)
    compute = original.model.batched_runner(model_caller(original))
    settler = Settler(given, files, stated, model, graph, task, data, tuning, compute, facts.guesses)
    ways = readings.of_task(task, facts.task, model)
    settler, defaults = readings.settle(settler, [own for reading, own in ways if reading.likely] or [task])
    unread = still_unread(stated, given)
    complete = given.with_defaults(defaults)
    preprocessor, settled = complete.build(), complete.is_settled(model.inputs)
    if len(ways) > 1:
        readable = tuning.with_defaults(defaults) if isinstance(tuning, RawDataSet) else tuning
        task = readings.choose(ways, readable if settled else None, settler, context)
    advice = readings.advice_on(task, model, facts.task)
    if advice and task.name == NoTask.name and "readings" not in context.notes:
        context.warnings.append(f"no box is decoded, so `predict` gives tensors. {advice}")
    if not data.raw and (unread or not settled):
        # The release then takes arrays alone.
        preprocessor, unread = Preprocessor(), []
    if settler.chosen:
        context.warnings.append(
            f"the labels chose the preprocessing: {', '.join(as_yaml(settler.chosen))} ({settler.evidence}). "
            f"Write it in data.{options.data}"
        )
    if facts.for_deepstream and isinstance(task, Detection) and isinstance(preprocessor, ImagePreprocessor):
        task = replace(task, nvinfer=preprocessor.input_size(model.inputs[0]) or task.nvinfer)
    processor = Processor(task, preprocessor, data.raw)
    processor.save(context.output("task"))
    context.describe(
        "task",
        task=processor.to_json(),
        choices=choices,
        unread=list(map(asdict, unread)),
        code=facts.code,
        advice=advice,
    )
    context.describe(
        "preprocessing",
        items=model.items,
        options=defaults,
        pages=task.takes_pages,
        prompts=task.prompts if isinstance(task, Embedding) else {},
        vocabulary=given.digest if isinstance(given, TextOptions) else None,
        question=None if settled else settler.question(options.data),
    )
    # For `optimize init`.
    context.notes |= {"chosen": settler.chosen} if settler.chosen else {}
    context.notes |= {} if settled or not data.raw else {"usual": list(settler.choices().items())}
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
