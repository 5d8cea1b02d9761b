"""`package`: an engine that has passed its gates, as a Triton model repository or a DeepStream configuration."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import model_validator

from calibration.precisions import INT8
from optimizer.api import Context, Pass, Setting, Uses
from optimizer.backends import backend
from optimizer.data import tables
from optimizer.data.images import Images
from optimizer.errors import InputError
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase
from optimizer.serving import deepstream, triton
from optimizer.serving.deepstream import DeepStreamOptions
from optimizer.serving.triton import TritonOptions
from optimizer.system.targets import Target


class PackageOptions(TritonOptions, DeepStreamOptions):
    format: Annotated[Literal["triton", "deepstream"], AnyCase] = "triton"
    """What is to serve the engine."""

    @model_validator(mode="after")
    def _for_this_format(self) -> PackageOptions:
        other = DeepStreamOptions if self.format == "triton" else TritonOptions
        if stray := sorted(self.model_fields_set & other.model_fields.keys()):
            raise ValueError(f"`{stray[0]}` has no effect on a {self.format} package. Remove it.")
        return self


@dataclass(frozen=True)
class PackageFacts:
    # Triton's name for the model, or DeepStream's classes.
    name: str = ""
    classes: Sequence[str] = ()


def _require_support(format: str, target: Target) -> None:
    if not (backend(target).triton if format == "triton" else backend(target).deepstream):
        raise InputError(f"{format} cannot load an engine of {target.backend}. Give this entry a `target` that it can.")


def prepare(options: PackageOptions, setting: Setting) -> Uses:
    if setting.target:
        _require_support(options.format, setting.target)
    if options.format == "triton":
        return Uses(facts=PackageFacts(name=options.name or setting.name), local=True)
    data = setting.data[setting.data_set(options.data)]
    if not isinstance(data, Images):
        raise InputError(
            f"DeepStream's preprocessing is derived from an `images` data set, and `{options.data}` is none."
        )
    deepstream.check(data)
    classes: Sequence[str]
    if options.labels:
        classes = tables.class_names(options.labels)
    else:
        of_model = Companions(setting.model, setting.folder).classes()
        classes = data.class_names() or of_model
    return Uses(data={"images": options.data}, facts=PackageFacts(classes=classes), local=True)


def run(options: PackageOptions, context: Context[PackageFacts]) -> None:
    engine = context.inputs["engine"].engine
    folder = context.output("package")
    _require_support(options.format, engine.target)
    if options.format == "triton":
        config, warnings = triton.configure(engine, context.facts.name, options)
        files = {f"{context.facts.name}/config.pbtxt": config}
        home = folder / context.facts.name / "1"
    else:
        data = context.data["images"]
        assert isinstance(data, Images)
        if engine.description.asked == INT8.name and not engine.target.runtime.gpu:
            raise InputError("TensorRT cannot parse INT8 that was made for a CPU. Use the target `tensorrt`.")
        files, warnings = deepstream.configure(engine, data, context.facts.classes, options)
        home = folder
    home.mkdir(parents=True, exist_ok=True)
    for path in engine.files:
        shutil.copyfile(path, home / path.name)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")
    context.describe("package", format=options.format)
    context.warnings += warnings


PASS = Pass(PackageOptions, run, takes=("engine",), gives=("package",), prepare=prepare, awaits_gates=True)
