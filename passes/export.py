"""`export`: a model from any framework as ONNX, checked against that framework's own outputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from optimizer import frameworks
from optimizer.api import MODEL, Context, Pass, Setting, Uses
from optimizer.errors import InputError
from optimizer.frameworks import ExportOptions, Request, Sides, Source, paddle_setup, sources
from optimizer.frameworks.companions import Companions
from optimizer.tensors import signature
from optimizer.tensors.comparison import distance

_FOR_ANY_SOURCE = {"tolerance", "files", "file", "pooling"}


@dataclass(frozen=True)
class ExportFacts:
    """What planning learns about the source. `Source` and `Request` describe the fields that they share."""

    framework: str
    path: Path | None
    name: str | None
    revision: str | None
    data_inputs: signature.Signature
    resize: Sides | None
    crop: Sides | None
    # The sentence-embedding head to add, and whether it scales its vectors to length 1.
    pooling: str
    normalize: bool
    # Paddle's distributions. They are here for the key, since they lie in another interpreter.
    packages: list[str]


def prepare(options: ExportOptions, setting: Setting) -> Uses:
    model = Companions(setting.model, setting.folder)
    source = sources.identify(model, options)
    if source.framework == "onnx_file" and (ignored := sorted(options.model_fields_set - _FOR_ANY_SOURCE)):
        raise InputError(f"`export.{ignored[0]}` has no effect on a model that is ONNX already. Remove it.")
    data_inputs = []
    if source.framework == "pytorch" and source.name and not options.inputs:
        # Only names, types and shapes, so that editing the data does not export the model again.
        outlines = (data.outline() for data in setting.data.values())
        data_inputs = signature.from_json(next(filter(None, outlines), []))
    stated_pooling, normalize = "none", False
    if source.framework in ("huggingface", "onnx_file"):
        stated_pooling, normalize = model.pooling()
    packages = []
    if source.framework == "paddle":
        named = paddle_setup.named(options.python, setting.folder)
        packages = named.packages() if named else [*paddle_setup.PACKAGES, paddle_setup.LEGACY]
    preprocessing = model.preprocessing() if source.framework == "huggingface" else {}
    facts = ExportFacts(
        framework=source.framework,
        path=source.path,
        name=source.name,
        revision=source.revision,
        data_inputs=data_inputs,
        resize=preprocessing.get("resize"),
        crop=preprocessing.get("crop"),
        pooling=options.pooling or ("none" if options.outputs else stated_pooling),
        normalize=normalize,
        packages=packages,
    )
    return Uses(files={"model": source.path} if source.path else {}, tools=source.tools, facts=facts, local=True)


def run(options: ExportOptions, context: Context[ExportFacts]) -> None:
    from calibration.graphs.session import Session
    from optimizer.frameworks import pooling

    facts = context.facts
    source = Source(facts.framework, path=facts.path, name=facts.name, revision=facts.revision)
    request = Request(
        source,
        options,
        context.folder,
        hints=context.hints,
        data_inputs=facts.data_inputs,
        resize=facts.resize,
        crop=facts.crop,
    )
    exported = frameworks.exporter(source)(request)
    if facts.pooling != "none":
        exported = pooling.add(exported, facts.pooling, normalize=facts.normalize)
    example = {name: list(array.shape) for feed, _ in exported.checks[:1] for name, array in feed.items()}
    context.give_model(exported.model, example=example, accepted=exported.accepted)
    context.unchanged |= {"original": "model", "fp32": "model"}
    context.warnings += exported.warnings
    context.notes |= exported.notes
    if source.revision:
        context.notes |= {"repository": source.name, "revision": source.revision}
    else:
        context.discovered |= exported.discovered
    if exported.checks:
        session = Session(context.output("model") / MODEL)
        error = max(distance(wanted, session.run(feed)) for feed, wanted in exported.checks)
        if error > options.tolerance:
            raise InputError(
                f"the ONNX model's outputs differ from the source's by a relative error of {error:.3g}, and "
                f"`tolerance` is {options.tolerance:g}. Look for randomness, or control flow that depends on the input."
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
