"""`fidelity`: whether the FP32 release does the model's own job, which `parity` takes for granted.

It holds the export against its framework, and the whole job against the model's library. Where no library can judge
the results, the labels do. A key of the model's files that is neither obeyed nor shown to be harmless stops the run.
`parity` waits for this step, and fails an engine whose model the labels have failed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from optimizer.api import Artifact, Context, Gate, Implied, Options, Pass, Setting, Uses
from optimizer.core.system import tools
from optimizer.data.preprocessing import SIZES, VALUES, TextOptions
from optimizer.data.raw import RawDataSet
from optimizer.frameworks import ExportOptions, ExportRequest, ModelRefusal, judges
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated import RESULTS, Unread
from optimizer.runtime import Feed, InputError, Signature, generation
from optimizer.runtime.profiles import narrow_inputs
from optimizer.runtime.tasks.detection import Detection
from passes import export
from passes.export import ExportFacts

ABOVE_CHANCE = "fp32_above_chance"
# Boxes are compared down to this score, so that there are some.
_FAINT_SCORE = 0.05
# So many tokens are generated for each item.
_NEW_TOKENS = 24


class FidelityOptions(Options):
    data: str
    export: ExportOptions
    # Whether the labels are the task's own, and not for a function of the user's to read.
    labels: bool = True


@dataclass(frozen=True)
class FidelityFacts:
    export: ExportFacts
    model: str
    # The keys of the preprocessing and of the task that the recipe states.
    stated: tuple[str, ...]
    task_stated: tuple[str, ...]


def _needs_no_library(data: str, setting: Setting) -> bool:
    """Whether a lone ONNX file is run on arrays."""
    return setting.model.lower().endswith(".onnx") and not setting.data[data].raw


def implied(data: str, setting: Setting, *, labels: bool) -> dict[str, Implied]:
    """Return the `Uses.implied` of a gate that reads this data set. Unlabelled arrays for a bare graph have none."""
    options, samples = setting.upstream.get("original"), setting.data[data]
    if not isinstance(options, ExportOptions):
        return {}
    if _needs_no_library(data, setting) and not (labels and samples.labelled):
        return {}
    return {"fidelity": Implied("fidelity", FidelityOptions(data=data, export=options, labels=labels))}


def prepare(options: FidelityOptions, setting: Setting) -> Uses:
    uses, data = export.source_uses(options.export, setting), setting.data[setting.data_set(options.data)]
    stated = data.preprocessing.stated if isinstance(data, RawDataSet) else ()
    libraries = judges.libraries(uses.facts.source, ModelFiles(setting.model, setting.folder))
    return replace(
        uses,
        data={"validation": options.data},
        tools=[*uses.tools, *filter(tools.version, libraries)],
        facts=FidelityFacts(uses.facts, setting.model, tuple(sorted(stated)), _stated_settings(setting)),
        implied=setting.task_step(options.data),
        # That also gives it a process of its own, for a library or the user's code to change as it likes.
        local=not _needs_no_library(options.data, setting),
    )


def _stated_settings(setting: Setting) -> tuple[str, ...]:
    given = fields(setting.task) if setting.task else ()
    return tuple(
        each.name for each in given if each.name != "files" and getattr(setting.task, each.name) != each.default
    )


def _case(request: ExportRequest, inputs: Signature, context: Context[FidelityFacts]) -> judges.Case:
    facts, data, original = context.facts, context.data["validation"], context.inputs["original"]
    files, processor = ModelFiles(facts.model, context.folder), context.inputs["task"].processor
    if isinstance(task := processor.task, Detection):
        processor = replace(processor, task=replace(task, score=min(task.threshold, _FAINT_SCORE)))
    options = getattr(data, "preprocessing", None)
    shapes = (tensor.shape or () for tensor in generation.prompt_inputs(inputs))
    settings = original.model.generation
    return judges.Case(
        request,
        files,
        tokenizer=options.home(files) if isinstance(options, TextOptions) else files,
        processor=processor,
        stated=facts.stated,
        task_stated=facts.task_stated,
        metadata=dict(context.load_model("original").metadata_props),
        length=next((shape[1] for shape in shapes if len(shape) == 2 and isinstance(shape[1], int)), None),
        new_tokens=max(min(_NEW_TOKENS, settings.context // 2 - len(settings.forced)), 1) if settings else None,
    )


def _ask_labels(
    run: Callable[[Feed], Feed], inputs: Signature, entry: dict[str, Any], context: Context[FidelityFacts]
) -> tuple[dict[str, Any], list[Gate]]:
    """Return `entry` with any score that is above chance, and the gates that the model fails."""
    from passes import fidelity_labels

    data, task = context.data["validation"], context.inputs["task"].processor.task
    try:
        unjudged = RESULTS not in entry.get("stages", ())
        failed = fidelity_labels.check_results(data, inputs, run, task, context.facts.task_stated) if unjudged else []
        score = None if failed else fidelity_labels.score_on_labels(data, inputs, run, task)
    except ModelRefusal:
        # `reference` reports it.
        return entry, []
    if score is None or not (score.above_chance or score.at_chance):
        return entry, failed
    measured = {"metric": score.metric, "value": score.value, "chance": score.chance, "samples": score.count}
    failed = (
        [fidelity_labels.chance_gate(ABOVE_CHANCE, score, next(data.batches(inputs)).feed)] if score.at_chance else []
    )
    return {"judge": "labels"} | entry | {"labels": measured}, failed


def failed_gates(artifacts: Mapping[str, Artifact]) -> list[Gate]:
    return [Gate(**gate) for gate in artifacts["fidelity"].meta.get("failed", ())] if "fidelity" in artifacts else []


def _refuse_unread(unread: Sequence[Unread], entry: dict[str, Any]) -> None:
    if not (open_keys := [each for each in unread if each.stage not in entry.get("stages", ())]):
        return
    reason = entry.get("reason") or f"{entry['judge']} cannot judge that stage"
    raise InputError(
        f"{', '.join(map(str, open_keys))} may change the results, and cannot be obeyed. Nothing shows that it is "
        f"harmless, since {reason}.\n  If it is, "
        f"write `export: {{ignore: [{', '.join(each.key for each in open_keys)}]}}`."
    )


def run(options: FidelityOptions, context: Context[FidelityFacts]) -> None:
    from passes import fidelity_export, fidelity_library

    facts, original, data = context.facts, context.inputs["original"], context.data["validation"]
    request = export.request_for(options.export, facts.export, context)
    # An edit to a branch that tracing did not take leaves the export as it was, and makes it wrong.
    context.reusable = options.export.cache or not request.source.is_code
    call = export.model_caller(original)
    if request.source.framework != "onnx_file":
        fidelity_export.check_export(request, facts.export.head, options.data, export.open_model(original), context)
    inputs = narrow_inputs(original.inputs, context.profiles) if data.adapts else original.inputs
    every = (Unread(**each) for each in (*context.inputs["task"].meta["unread"], *original.model.unread))
    unread = [each for each in every if each.key not in options.export.ignore]
    case = _case(request, inputs, context)
    entry = fidelity_library.LibraryCheck(
        case, call, inputs, original.model.generation, data, options.data, unread
    ).run()
    _refuse_unread(unread, entry)
    # A library that is given the recipe's own pixels cannot tell whether they are the right ones.
    unproven = RESULTS not in entry.get("stages", ()) or not {*SIZES, *VALUES, "color"}.isdisjoint(facts.stated)
    failed: list[Gate] = []
    if unproven and options.labels and not data.synthetic:
        entry, failed = _ask_labels(original.model.batched_runner(call), inputs, entry, context)
    context.describe("fidelity", failed=list(map(asdict, failed)))
    harmless = {"harmless": list(map(str, unread))} if unread else {}
    context.notes["judged"] = {"judge": None} | entry | harmless
    context.discovered |= case.files.looked_for


PASS = Pass(
    FidelityOptions,
    run,
    takes=("original",),
    may_take=("profiles",),
    gives=("fidelity",),
    tools=("onnxruntime",),
    prepare=prepare,
    unkeyed=("data",),
    internal=True,
)
