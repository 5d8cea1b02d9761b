"""`package`: an engine that has passed its gates, for Triton, for DeepStream, or in an OCI artifact."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from calibration.precisions import INT8
from optimizer.api import Context, Pass, Setting, Traits, Uses
from optimizer.backends import builder_of
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.tensorrt.options import TensorRtOptions
from optimizer.core.options import AnyCase
from optimizer.core.system.targets import Target
from optimizer.data.images import Images
from optimizer.data.labels import read_class_names
from optimizer.frameworks.model_files import ModelFiles
from optimizer.packaging import deepstream, repository, triton, versions
from optimizer.packaging.deepstream import DeepStreamOptions
from optimizer.packaging.triton import TritonOptions
from optimizer.runtime import InputError
from optimizer.runtime.tensors import tensors_from_json
from passes.fold import FoldOptions


def _parse_release(value: Any) -> Any:
    """Return a release as text, since YAML reads Triton's 25.10 as the number 25.1."""
    if isinstance(value, int | float):
        return f"{value:.2f}" if value >= 20 else f"{value:.1f}"
    return value


class PackageOptions(TritonOptions, DeepStreamOptions):
    format: Annotated[Literal["triton", "deepstream", "oci"], AnyCase] = "triton"
    """What is to serve the engine. `oci` is the whole release as an artifact, with Dockerfiles for `optimize serve`
    and for Triton."""
    server: (
        Annotated[
            str, Field(pattern=r"^\d+\.\d+$"), BeforeValidator(_parse_release, json_schema_input_type=str | float)
        ]
        | None
    ) = None
    """The release of Triton's container or of DeepStream, such as `25.06` or `9.2`. The run warns if it cannot load
    the engine."""

    @model_validator(mode="after")
    def _check_format_options(self) -> Self:
        other = TritonOptions if self.format == "deepstream" else DeepStreamOptions
        if stray := sorted(self.model_fields_set & other.model_fields.keys()):
            raise ValueError(f"`{stray[0]}` has no effect on a {self.format} package. Remove it.")
        return self


@dataclass(frozen=True)
class PackageFacts:
    # Triton's name for the model, or DeepStream's classes.
    name: str = ""
    classes: Sequence[str] = ()
    # Of `stages`: its place among them, and the first one's classes that it runs on.
    stage: int | None = None
    only: Sequence[str] = ()


def _require_support(options: PackageOptions, target: Target) -> None:
    """Raise unless the server can load the target's engines. An OCI artifact needs none, unless it has options."""
    served = options.format != "oci" or options.model_fields_set - {"format"}
    if served and not (
        target.definition.deepstream if options.format == "deepstream" else builder_of(target.definition).triton
    ):
        server = versions.DEEPSTREAM if options.format == "deepstream" else versions.TRITON
        raise InputError(f"{server.lower()} cannot load an engine of {target.backend}. Give it a `target` that it can.")
    triton.check(target, options)


def _prepare_triton(options: PackageOptions, setting: Setting) -> Uses:
    data = setting.data.get(setting.judged_data)
    has_items = data is not None and data.raw
    if options.raw and not has_items:
        raise InputError("`raw` serves items as they were validated, so it needs `images`, `text` or `audio` data.")
    raw = setting.task is not None and has_items if options.raw is None else options.raw
    facts = PackageFacts(name=options.name or setting.name)
    return Uses(facts=facts, implied=setting.task_step() if raw else {}, local=True)


def _prepare_deepstream(options: PackageOptions, setting: Setting) -> Uses:
    data = setting.data[setting.data_set(options.data)]
    if not isinstance(data, Images):
        raise InputError(f"DeepStream's preprocessing comes from an `images` data set, and `{options.data}` is none.")
    deepstream.check(data.preprocessing.build())
    if isinstance(fold := setting.upstream.get("fold"), FoldOptions) and fold.preprocess:
        raise InputError(deepstream.FOLDED_PIXELS)
    is_plan = setting.target and setting.target.definition.deepstream == "model-engine-file"
    if is_plan and isinstance(build := setting.upstream.get("engine"), TensorRtOptions):
        deepstream.check_plan(version_compatible=build.version_compatible, plugins=build.plugins)
    if options.labels:
        facts = PackageFacts(classes=read_class_names(options.labels))
    else:
        facts = PackageFacts(classes=data.class_names() or ModelFiles(setting.model, setting.folder).classes())
    return Uses(facts=facts, implied=setting.task_step(options.data), takes=("original",), local=True)


def prepare(options: PackageOptions, setting: Setting) -> Uses:
    if setting.target:
        _require_support(options, setting.target)
    return (_prepare_deepstream if options.format == "deepstream" else _prepare_triton)(options, setting)


def check(options: PackageOptions, model: Mapping[str, Any], data: object) -> None:
    if options.format == "deepstream":
        deepstream.check_inputs(tensors_from_json(model["inputs"]))


def _require_fixed_outputs(engine: BuiltEngine, context: Context[PackageFacts]) -> None:
    from calibration.graphs.graph import DATA_DEPENDENT

    first = 1 if engine.description.batched else 0
    free = [t for t in engine.description.outputs if any(isinstance(size, str) for size in (t.shape or "??")[first:])]
    if free and (found := DATA_DEPENDENT & {node.op_type for node in context.load_model("original").graph.all_nodes()}):
        raise InputError(
            f"nvinfer needs outputs of fixed size, and {min(found)} makes that of {free[0]} depend on the data. "
            "Export the model without it, and let `fold` add the decoding."
        )


def _stage_keys(options: PackageOptions, context: Context[PackageFacts]) -> dict[str, Any]:
    if (stage := context.facts.stage) is None:
        return {}
    classes = getattr(context.inputs["primary"].processor.task, "labels", ())
    only = [classes.index(name) if classes else int(name) for name in context.facts.only]
    return deepstream.stage_keys(stage, only, options)


def _write_nvinfer(options: PackageOptions, engine: BuiltEngine, context: Context[PackageFacts], folder: Path) -> None:
    if engine.description.asked == INT8.name and not engine.definition.gpu:
        raise InputError("TensorRT cannot parse INT8 that was made for a CPU. Use the target `tensorrt`.")
    _require_fixed_outputs(engine, context)
    files, warnings = deepstream.configure(
        engine, context.processor, context.facts.classes, options, _stage_keys(options, context)
    )
    context.warnings += warnings
    for path in engine.files:
        shutil.copyfile(path, folder / path.name)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def _write_triton(options: PackageOptions, engine: BuiltEngine, context: Context[PackageFacts], folder: Path) -> None:
    task = context.task.folder if "task" in context.inputs else None
    models = folder / "models" if options.format == "oci" else folder
    context.warnings += repository.write(models, engine, context.facts.name, task, options)
    if context.facts.stage == 0:
        context.warnings.append("Triton serves each stage's tensors, and only `optimize serve` runs the whole chain")
    if options.format == "oci":
        release = options.server or versions.latest_compatible(engine, versions.TRITON)
        text = repository.dockerfile(models, release, engine.description.runtime)
        (folder / "Dockerfile").write_text(text, encoding="utf-8", newline="\n")


def run(options: PackageOptions, context: Context[PackageFacts]) -> None:
    engine, folder = context.inputs["engine"].engine, context.output("package")
    _require_support(options, engine.target)
    context.describe("package", format=options.format, requires=engine.description.runtime, server=options.server)
    if options.format == "deepstream":
        _write_nvinfer(options, engine, context, folder)
        is_plan = engine.definition.deepstream == "model-engine-file"
        warning = versions.compatibility_warning(engine, versions.DEEPSTREAM, options.server) if is_plan else None
    elif options.format == "oci" and context.facts.stage is not None:
        warning = "Triton cannot run `stages`, so the artifact has no Dockerfile for it"
    elif builder_of(engine.definition).triton:
        _write_triton(options, engine, context, folder)
        warning = versions.compatibility_warning(engine, versions.TRITON, options.server)
    else:
        warning = f"Triton cannot load an engine of {engine.target.backend}, so the artifact has no Dockerfile for it"
    if warning:
        context.warnings.append(warning)


PASS = Pass(
    PackageOptions,
    run,
    takes=("engine",),
    may_take=("fold",),
    gives=("package",),
    traits=lambda options: Traits(package_format=options.format),
    prepare=prepare,
    unkeyed=("data",),
    check=check,
    awaits_gates=True,
)
