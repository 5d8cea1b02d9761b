"""`export`: a model from any framework as ONNX, checked against that framework's own outputs on its example.

`trace` goes before it for `net.py:build`, and `fidelity` repeats the check on the recipe's data.
"""

import shutil
from dataclasses import dataclass, replace
from typing import Any

from optimizer import frameworks
from optimizer.api import MODEL, PROGRAM, Artifact, Context, Implied, Pass, Setting, Uses
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.description import describe_model
from optimizer.core.tensors.generation_setup import read_generation_config
from optimizer.frameworks import ExportOptions, ExportRequest, ImageSize, ModelSource, paddle_setup, sources
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import InputError, Signature, generation
from optimizer.runtime.tensors import tensors_from_json

_COMMON_OPTIONS = {"tolerance", "files", "pooling"}
_MODULE_OPTIONS = {"inputs", "outputs", "dynamic_axes", "opset"}
# What each framework's models are called, and the other options that it reads.
_FRAMEWORK_OPTIONS = {
    "onnx_file": ("a model that is ONNX already", {"inputs", "file"}),
    "paddle": ("a Paddle model", {"inputs", "python"}),
    "tensorflow": ("a TensorFlow model", {"inputs", "opset"}),
    "pytorch": ("a `.pt2` program", {"outputs", "opset"}),
    "torchscript": ("a TorchScript file", _MODULE_OPTIONS),
    "torch_code": ("`net.py:build`", {*_MODULE_OPTIONS, "args", "weights", "cache"}),
    "timm_hub": ("a timm model", {*_MODULE_OPTIONS, "args"}),
    "huggingface": ("a Transformers model", {*_MODULE_OPTIONS, "args", "architecture"}),
}
# These state their own input shapes, which `inputs` then replaces.
_GRAPH_FRAMEWORKS = ("onnx_file", "paddle", "tensorflow")
_PROGRAM_FRAMEWORKS = ("pytorch", "torch_code", "timm_hub", "huggingface")
_GENERATIVE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# In the exported model's folder: the files that a generative engine needs beside it.
TOKENIZER_FOLDER = "companions"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


@dataclass(frozen=True)
class ExportFacts:
    """What planning learns about the source. `ExportRequest` describes the fields that it shares."""

    # None where the key must not follow the file's content. `reference`, the recipe's `model`, then names it.
    source: ModelSource | None
    reference: str | None = None
    data_inputs: Signature = ()
    resize: ImageSize | None = None
    crop: ImageSize | None = None
    # The sentence-embedding head to add, and whether it scales its vectors to length 1.
    pooling: str = "none"
    normalize: bool = False
    # Paddle's distributions. They are here for the key, since they lie in another interpreter.
    packages: tuple[str, ...] = ()
    generates: bool = False
    needs_onnx: bool = True
    needs_program: bool = False


def identify(options: ExportOptions, setting: Setting) -> ModelSource:
    """Return the source of the recipe's model, or raise InputError if these options do not suit it."""
    source = sources.identify(ModelFiles(setting.model, setting.folder), options)
    if options.cache and not source.is_code:
        raise InputError("`export.cache` is for `net.py:build`. Any other model is cached by its content. Remove it.")
    kind, obeyed = _FRAMEWORK_OPTIONS[source.framework]
    if ignored := sorted(options.model_dump(exclude_defaults=True).keys() - _COMMON_OPTIONS - obeyed):
        raise InputError(f"`export.{ignored[0]}` has no effect on {kind}. Remove it.")
    return source


def _generates(options: ExportOptions, setting: Setting, source: ModelSource) -> bool:
    """Whether to export with a cache. A recipe that deals in the tensors of one plain call keeps those."""
    if source.framework not in ("huggingface", "onnx_file"):
        return False
    model, asked = ModelFiles(setting.model, setting.folder), options.args.get("use_cache")
    architecture = options.architecture or next(iter(model.settings("config.json").get("architectures") or ()), "")
    reshaped = options.inputs or options.outputs or options.dynamic_axes
    can = architecture.endswith(_GENERATIVE_SUFFIXES) and not reshaped
    if asked and not can:
        raise InputError("`use_cache` is for a model that generates, with its own inputs and outputs. Remove it.")
    if asked is not None:
        return bool(asked)
    if setting.task is not None:
        return can and setting.task.generates
    return can and any(data.raw for data in setting.data.values()) and not setting.tensors


def _require_program(facts: ExportFacts, source: ModelSource) -> None:
    if source.framework not in _PROGRAM_FRAMEWORKS:
        kind, _ = _FRAMEWORK_OPTIONS[source.framework]
        raise InputError(f"aotinductor compiles PyTorch modules and `.pt2` programs, not {kind}. Use another target.")
    if facts.generates:
        raise InputError("aotinductor builds no model that generates. Use another target, or `task: none`.")
    if facts.pooling != "none":
        raise InputError("aotinductor cannot add the model's pooling. Change the target, or `export: {pooling: none}`.")


def open_program(model: Artifact) -> Any:
    """Return a session that runs the PyTorch program of an original model that is `opaque`."""
    from optimizer.frameworks import programs

    return programs.ProgramSession(model.folder / PROGRAM, [t.name for t in model.inputs], model.model.output_names)


def source_uses(options: ExportOptions, setting: Setting) -> Uses:
    """Return the `Uses` of a step that loads the source, and is keyed by its files."""
    model, source = ModelFiles(setting.model, setting.folder), identify(options, setting)
    data_inputs = []
    if source.framework in ("torch_code", "torchscript") and not options.inputs:
        # Only names, types and shapes, so that editing the data does not export the model again.
        outlines = (data.outline() for data in setting.data.values())
        data_inputs = tensors_from_json(next(filter(None, outlines), []))
    stated_pooling, normalize = "none", False
    if source.framework in ("huggingface", "onnx_file"):
        stated_pooling, normalize = model.pooling()
    packages = []
    if source.framework == "paddle":
        named = paddle_setup.find_interpreter(options.python, setting.folder)
        packages = named.packages() if named else [*paddle_setup.PACKAGES, paddle_setup.LEGACY]
    preprocessing = model.preprocessing() if source.framework == "huggingface" else {}
    generates = _generates(options, setting, source)
    facts = ExportFacts(
        source,
        reference=setting.model if generates else None,
        data_inputs=data_inputs,
        resize=preprocessing.get("resize"),
        crop=preprocessing.get("crop"),
        pooling=options.pooling or ("none" if options.outputs else stated_pooling),
        normalize=normalize,
        packages=tuple(packages),
        generates=generates,
        needs_onnx=any(target.definition.reads_onnx for target in setting.targets),
        needs_program=not all(target.definition.reads_onnx for target in setting.targets),
    )
    if facts.needs_program:
        _require_program(facts, source)
    return Uses(files={"model": source.path} if source.path else {}, tools=source.tools, facts=facts, local=True)


def prepare(options: ExportOptions, setting: Setting) -> Uses:
    uses = source_uses(options, setting)
    if options.cache or not uses.facts.source.is_code:
        return uses
    # What the function gave stands in the key for its file, and for the data.
    facts = replace(uses.facts, source=None, reference=setting.model, data_inputs=())
    return replace(uses, files={}, facts=facts, implied={"program": Implied("trace", options)})


def request_for(options: ExportOptions, context: Context[ExportFacts]) -> ExportRequest:
    facts = context.facts
    return ExportRequest(
        facts.source or sources.identify(ModelFiles(facts.reference or "", context.folder), options),
        options,
        context.folder,
        hints=context.hints,
        data_inputs=facts.data_inputs,
        resize=facts.resize,
        crop=facts.crop,
        generates=facts.generates,
        needs_onnx=facts.needs_onnx,
        needs_program=facts.needs_program,
    )


def _set_up_generation(inputs: Signature, request: ExportRequest, context: Context[ExportFacts]) -> dict[str, Any]:
    """If the model has a cache, store its tokenizer with it and return its `generation` for the description."""
    if not (request.generates and generation.cache_inputs(inputs)):
        return {}
    model = ModelFiles(context.facts.reference or "", context.folder)
    (folder := context.output("model") / TOKENIZER_FOLDER).mkdir()
    for path in filter(None, map(model.file, _TOKENIZER_FILES)):
        shutil.copyfile(path, folder / path.name)
    config = model.settings("config.json") | model.settings("generation_config.json")
    context.discovered |= model.looked_for
    return {"generation": read_generation_config(config, inputs).to_json()}


def run(options: ExportOptions, context: Context[ExportFacts]) -> None:
    from calibration.graphs.session import Session
    from optimizer.frameworks import export_check, pooling, reshaping

    facts, request = context.facts, request_for(options, context)
    source = request.source
    if "program" in context.inputs:
        traced = context.inputs["program"].meta
        request = replace(request, program=traced["digest"], data_inputs=tensors_from_json(traced["data_inputs"]))
        context.reusable = request.program is not None
    exported = frameworks.exporter(source)(request)
    if options.inputs and source.framework in _GRAPH_FRAMEWORKS:
        exported = reshaping.override(exported, options.inputs)
    if facts.pooling != "none":
        exported = pooling.add_pooling(exported, facts.pooling, normalize=facts.normalize)
    example = {name: list(array.shape) for feed, _ in exported.checks[:1] for name, array in feed.items()}
    if options.inputs and not example:
        example = {name: list(shape) for name, shape in exported.accepted.items()}
    generating = _set_up_generation(tensors_from_json(describe_model(exported.model)["inputs"]), request, context)
    opaque = {"opaque": exported.opaque} if exported.opaque else {}
    context.give_model(exported.model, example=example, accepted=exported.accepted, **generating, **opaque)
    if exported.program is not None:
        import torch

        torch.export.save(exported.program, context.output("model") / PROGRAM)
    context.unchanged |= {"original": "model", "fp32": "model"}
    context.warnings += exported.warnings
    context.notes |= exported.notes
    if source.revision:
        context.notes |= {"repository": source.name, "revision": source.revision}
    else:
        context.discovered |= exported.discovered
    if exported.checks:
        given = Artifact(context.output("model"), "")
        session = open_program(given) if exported.opaque else Session(given.folder / MODEL)
        error = max(distance(wanted, session.run(feed)) for feed, wanted in exported.checks)
        if error > options.tolerance:
            raise InputError(
                f"the ONNX model's outputs differ from the source's by a relative error of {error:.3g}, and "
                f"`tolerance` is {options.tolerance:g}.\n  "
                f"{export_check.advice(exported.model, error, options.tolerance)}"
            )
        context.notes["relative_error"] = error


PASS = Pass(
    ExportOptions,
    run,
    gives=("model", "original", "fp32"),
    tools=("onnx", "onnx-ir"),
    prepare=prepare,
    isolated=True,
    unkeyed=("python",),
)
