"""`export`: a model from any framework as ONNX, checked against that framework's own outputs."""

from __future__ import annotations

from dataclasses import asdict

from optimizer import frameworks
from optimizer.api import MODEL, Context, Pass, Setting, Uses
from optimizer.errors import InputError
from optimizer.frameworks import ExportOptions, Request, Source, paddle_setup, sources
from optimizer.frameworks.companions import Companions
from optimizer.tensors.comparison import distance

_FOR_ANY_SOURCE = {"tolerance", "files", "file", "pooling"}


def prepare(options: ExportOptions, setting: Setting) -> Uses:
    model = Companions(setting.model, setting.folder)
    source = sources.identify(model, options)
    if source.framework == "onnx_file" and (ignored := sorted(options.model_fields_set - _FOR_ANY_SOURCE)):
        raise InputError(f"`export.{ignored[0]}` has no effect on a model that is ONNX already. Remove it.")
    facts = asdict(source) | {"tools": ()}
    if source.framework == "pytorch" and source.name and not options.inputs:
        # Only names, types and shapes, so that editing the data does not export the model again.
        facts["outline"] = next(filter(None, (data.outline() for data in setting.data.values())), [])
    if source.framework in ("huggingface", "onnx_file"):
        method, normalize = model.pooling()
        facts |= {"pooling": options.pooling or ("none" if options.outputs else method), "normalize": normalize}
    if source.framework == "paddle":
        named = paddle_setup.named(options.python, setting.folder)
        facts["packages"] = named.packages() if named else [*paddle_setup.PACKAGES, paddle_setup.LEGACY]
    if source.framework == "huggingface":
        facts["preprocessing"] = {
            key: value for key, value in model.preprocessing().items() if key in ("resize", "crop")
        }
    return Uses(files={"model": source.path} if source.path else {}, tools=source.tools, facts=facts, local=True)


def run(options: ExportOptions, context: Context) -> None:
    from calibration.graphs.session import Session
    from optimizer.frameworks import pooling

    facts = context.facts
    source = Source(facts["framework"], path=facts["path"], name=facts["name"], revision=facts["revision"])
    exported = frameworks.exporter(source)(Request(source, options, context.folder, facts, context.hints))
    if (method := facts.get("pooling", options.pooling or "none")) != "none":
        exported = pooling.add(exported, method, normalize=facts.get("normalize", False))
    example = {name: list(array.shape) for feed, _ in exported.checks[:1] for name, array in feed.items()}
    context.give_model(exported.model, example=example, accepted=exported.accepted)
    context.unchanged |= {"original": "model", "fp32": "model"}
    context.discovered |= set() if source.revision else exported.discovered
    context.warnings += exported.warnings
    context.notes |= exported.notes | (
        {"repository": source.name, "revision": source.revision} if source.revision else {}
    )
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
