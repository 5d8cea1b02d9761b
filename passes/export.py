"""`export`: a model from any framework as ONNX, checked against that framework's own outputs on its example.

`trace` goes before it for `net.py:build`, and `fidelity` repeats the check on the recipe's data.
"""

import gc
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from optimizer import frameworks
from optimizer.api import MODEL, PROGRAM, Artifact, Context, Implied, Pass, Setting, Uses
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.description import describe_model
from optimizer.core.tensors.feeds import format_shapes
from optimizer.data.images import Images
from optimizer.data.preprocessing import ImageOptions
from optimizer.data.raw import RawDataSet
from optimizer.frameworks import (
    ExportOptions,
    ExportRequest,
    ImageInput,
    ModelRefusal,
    ModelSource,
    paddle_setup,
    sources,
)
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.generation import may_generate, read_generation
from optimizer.frameworks.stated.sentence_transformers import SentenceHead, read_head
from optimizer.runtime import Feed, InputError, Signature, generation
from optimizer.runtime.tensors import tensors_from_json

_COMMON_OPTIONS = {"tolerance", "files", "pooling", "ignore"}
_MODULE_OPTIONS = {"inputs", "outputs", "dynamic_axes", "opset"}
# What each framework's models are called, and the other options that it reads.
_FRAMEWORK_OPTIONS = {
    "onnx_file": ("a model that is ONNX already", {"inputs", "file", "generation"}),
    "paddle": ("a Paddle model", {"inputs", "python"}),
    "tensorflow": ("a TensorFlow model", {"inputs", "opset"}),
    "pytorch": ("a `.pt2` program", {"outputs", "opset"}),
    "torchscript": ("a TorchScript file", _MODULE_OPTIONS),
    "torch_code": ("`net.py:build`", {*_MODULE_OPTIONS, "args", "weights", "cache"}),
    "timm_hub": ("a timm model", {*_MODULE_OPTIONS, "args"}),
    "huggingface": ("a Transformers model", {*_MODULE_OPTIONS, "args", "architecture", "tower", "generation"}),
    "sentence_modules": ("a model with these Sentence Transformers modules", {"opset", "args", "dynamic_axes"}),
}
# These state their own input shapes, which `inputs` then replaces.
_GRAPH_FRAMEWORKS = ("onnx_file", "paddle", "tensorflow")
_PROGRAM_FRAMEWORKS = ("pytorch", "torch_code", "timm_hub", "huggingface", "sentence_modules")
_PRETRAINED = ("huggingface", "sentence_modules")
# In the exported model's folder: the files that a generative engine needs beside it.
TOKENIZER_FOLDER = "companions"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


@dataclass(frozen=True)
class ExportFacts:
    """What planning learns about the source. `ExportRequest` describes the fields that it shares."""

    # None where the key must not follow the file's content. `reference`, the recipe's `model`, then names it.
    # It also names the folder of an ONNX file whose export reads the files beside it.
    source: ModelSource | None
    reference: str | None = None
    data_inputs: Signature = ()
    images: ImageInput = field(default_factory=ImageInput)
    tower: str | None = None
    # The sentence-embedding head to add.
    head: SentenceHead | None = None
    # The commit of an adapter's base on the hub.
    base: str | None = None
    # Paddle's distributions. They are here for the key, since they lie in another interpreter.
    packages: tuple[str, ...] = ()
    generates: bool = False
    needs_onnx: bool = True
    needs_program: bool = False
    # The keys of `generation` that the recipe's task gives.
    speech: dict[str, str] = field(default_factory=dict)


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
    can = may_generate(model, options)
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
    if facts.head:
        raise InputError("aotinductor cannot add the model's pooling. Change the target, or `export: {pooling: none}`.")


def open_program(model: Artifact) -> Any:
    """Return a session that runs the PyTorch program of an original model that is `opaque`."""
    from optimizer.frameworks import programs

    return programs.ProgramSession(model.folder / PROGRAM, [t.name for t in model.inputs], model.model.output_names)


def open_model(model: Artifact) -> Any:
    """Return a session of an original model."""
    from calibration.graphs.session import Session

    return open_program(model) if model.model.opaque else Session(model.folder / MODEL)


def model_caller(model: Artifact, session: Any = None) -> Callable[[Feed], Feed]:
    """Return one call of an original model, which raises InputError. With no `session`, the first call loads it."""
    load = cache(lambda: model.model.model_runner(session or open_model(model)))

    def call(feed: Feed) -> Feed:
        from optimizer.runtime.engines.onnxruntime import REFUSALS

        try:
            return load()(feed)
        except REFUSALS as error:
            shapes = format_shapes(feed)
            raise ModelRefusal(f"the FP32 model fails on {shapes}. Check the data and the profiles. {error}") from error

    return call


def _head(options: ExportOptions, model: ModelFiles, source: ModelSource) -> SentenceHead | None:
    if source.framework == "sentence_modules" and options.pooling:
        raise InputError("`export.pooling` cannot replace a part of these modules. Remove it, or set it to `none`.")
    reads = source.framework in ("huggingface", "onnx_file")
    stated = read_head(model)[0] if reads else None
    if options.pooling:
        return None if options.pooling == "none" else replace(stated or SentenceHead(()), modes=(options.pooling,))
    return None if options.outputs else stated


def _tower(options: ExportOptions, setting: Setting, model: ModelFiles) -> str | None:
    config = model.settings("config.json")
    has_towers = {"text_config", "vision_config"} <= config.keys() and (config.get("architectures") or ["Model"])[0]
    if options.tower or options.architecture or options.inputs or not str(has_towers).endswith("Model"):
        return options.tower
    kinds = {data.kind.removesuffix("s") for data in setting.data.values() if isinstance(data, RawDataSet)}
    if kinds not in ({"image"}, {"text"}):
        raise InputError(
            "the model has a tower for images and one for text. Choose one with `export: {tower: image}` or "
            "`export: {tower: text}`, or name a class with `architecture`."
        )
    return kinds.pop()


def _image_input(setting: Setting, model: ModelFiles) -> ImageInput:
    """Return what the data's preprocessing gives, or else what the model's own does."""
    given = [data.preprocessing for data in setting.data.values() if isinstance(data, Images)]
    sets = [options.build() for options in given or [ImageOptions().with_model_defaults(model)]]
    if not any(each.resizes or each.multiple_of or each.pads for each in sets):
        return ImageInput()
    sizes = {each.size for each in sets}
    size = sizes.pop() if len(sizes) == 1 else None
    return ImageInput(size, varies=size is None, masked=any(each.pad_to for each in sets))


def source_uses(options: ExportOptions, setting: Setting) -> Uses:
    """Return the `Uses` of a step that loads the source, and is keyed by its files."""
    model, source = ModelFiles(setting.model, setting.folder), identify(options, setting)
    data_inputs = []
    if source.framework in ("torch_code", "torchscript") and not options.inputs:
        # Only names, types and shapes, so that editing the data does not export the model again.
        outlines = (data.outline() for data in setting.data.values())
        data_inputs = tensors_from_json(next(filter(None, outlines), []))
    packages = []
    if source.framework == "paddle":
        named = paddle_setup.find_interpreter(options.python, setting.folder)
        packages = named.packages() if named else [*paddle_setup.PACKAGES, paddle_setup.LEGACY]
    generates, is_transformers = _generates(options, setting, source), source.framework == "huggingface"
    if options.generation and not generates:
        raise InputError("`export.generation` is for a model that is exported to generate. Remove it.")
    speaks = generates and setting.task is not None and setting.task.name == "speech-recognition"
    speech = {key: value for key in ("language", "task") if (value := getattr(setting.task, key, None)) and speaks}
    if twice := sorted(speech.keys() & options.generation.keys()):
        raise InputError(f"`{twice[0]}` is in both `task` and `export.generation`. Remove one.")
    takes_images = is_transformers and all(
        getattr(data, "kind", "images") == "images" for data in setting.data.values()
    )
    base = model.base if source.framework in _PRETRAINED else None
    facts = ExportFacts(
        source,
        data_inputs=data_inputs,
        images=_image_input(setting, model) if takes_images else ImageInput(),
        tower=_tower(options, setting, model) if is_transformers else None,
        head=_head(options, model, source),
        base=base.reference if base and base.repository else None,
        reference=setting.model if source.framework == "onnx_file" and (generates or model.modules) else None,
        packages=tuple(packages),
        generates=generates,
        needs_onnx=any(target.definition.reads_onnx for target in setting.targets),
        needs_program=not all(target.definition.reads_onnx for target in setting.targets),
        speech=speech,
    )
    if facts.needs_program:
        _require_program(facts, source)
    files = {"model": source.path} if source.path else {}
    if base and not base.repository:
        files["base"] = Path(base.reference)
    return Uses(files=files, tools=source.tools, facts=facts, local=True)


def prepare(options: ExportOptions, setting: Setting) -> Uses:
    uses = source_uses(options, setting)
    if options.cache or not uses.facts.source.is_code:
        return uses
    # What the function gave stands in the key for its file, and for the data.
    facts = replace(uses.facts, source=None, reference=setting.model, data_inputs=())
    return replace(uses, files={}, facts=facts, implied={"program": Implied("trace", options)})


def request_for(options: ExportOptions, facts: ExportFacts, context: Context[Any]) -> ExportRequest:
    files = ModelFiles(facts.reference or (facts.source.reference if facts.source else ""), context.folder)
    return ExportRequest(
        facts.source or sources.identify(files, options),
        options.model_copy(update={"generation": options.generation | facts.speech}),
        context.folder,
        files,
        hints=context.hints,
        data_inputs=facts.data_inputs,
        images=facts.images,
        tower=facts.tower,
        generates=facts.generates,
        needs_onnx=facts.needs_onnx,
        needs_program=facts.needs_program,
    )


def _set_up_generation(inputs: Signature, request: ExportRequest, context: Context[ExportFacts]) -> dict[str, Any]:
    """If the model has a cache, store its tokenizer with it and return its `generation` for the description."""
    if not (request.generates and generation.cache_inputs(inputs)):
        return {}
    model = request.files
    (folder := context.output("model") / TOKENIZER_FOLDER).mkdir()
    for path in filter(None, map(model.file, _TOKENIZER_FILES)):
        shutil.copyfile(path, folder / path.name)
    has_encoder = any(tensor.name == generation.DECODER_IDS for tensor in inputs)
    settings, unread = read_generation(model, request.options.generation, has_encoder=has_encoder)
    return {"generation": settings.to_json(), "unread": list(map(asdict, unread))}


def run(options: ExportOptions, context: Context[ExportFacts]) -> None:
    from optimizer.frameworks import export_check, pooling, reshaping

    # Tracing makes millions of objects that last, and this step has its process to itself.
    gc.set_threshold(50_000)
    facts, request = context.facts, request_for(options, context.facts, context)
    source = request.source
    if "program" in context.inputs:
        traced = context.inputs["program"].meta
        request = replace(request, program=traced["digest"], data_inputs=tensors_from_json(traced["data_inputs"]))
        context.reusable = request.program is not None
    exported = frameworks.exporter(source)(request)
    if options.inputs and source.framework in _GRAPH_FRAMEWORKS:
        exported = reshaping.override(exported, options.inputs)
    # Sentence Transformers' own ONNX files may hold their whole head.
    pooled = not options.pooling and any(v.name == "sentence_embedding" for v in exported.model.graph.outputs)
    if facts.head and not pooled:
        exported = pooling.add_pooling(exported, facts.head, request.files)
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
        context.discovered |= exported.discovered | (request.files.looked_for if facts.reference else set())
    if exported.checks:
        session = open_model(Artifact(context.output("model"), ""))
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
    unkeyed=("python", "ignore"),
)
