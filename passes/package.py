"""`package`: an engine that has passed its gates, as a Triton model repository or a DeepStream configuration."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Annotated, Literal

from pydantic import model_validator

from optimizer.api import META, Context, Pass, Setting, Uses
from optimizer.backends import Engine, runtime_files
from optimizer.data import tables
from optimizer.data.images import Images
from optimizer.errors import InputError
from optimizer.frameworks.companions import Companions
from optimizer.options import AnyCase
from optimizer.serving import deepstream, triton
from optimizer.serving.deepstream import DeepStreamOptions
from optimizer.serving.triton import TritonOptions


class PackageOptions(TritonOptions, DeepStreamOptions):
    format: Annotated[Literal["triton", "deepstream"], AnyCase] = "triton"
    """What is to serve the engine."""

    @model_validator(mode="after")
    def _for_this_format(self) -> PackageOptions:
        other = DeepStreamOptions if self.format == "triton" else TritonOptions
        if stray := sorted(self.model_fields_set & other.model_fields.keys()):
            raise ValueError(f"`{stray[0]}` has no effect on a {self.format} package. Remove it.")
        return self


def _require_support(format: str, backend: str) -> None:
    if backend in (("tensorrt-rtx",) if format == "triton" else ("tensorrt-rtx", "openvino", "litert")):
        raise InputError(f"{format} cannot load an engine of {backend}. Give this entry a `target` that it can.")


def prepare(options: PackageOptions, setting: Setting) -> Uses:
    if setting.target:
        _require_support(options.format, setting.target.backend)
    if options.format == "triton":
        return Uses(facts={"name": options.name or setting.name}, local=True)
    data = setting.data[setting.data_set(options.data)]
    if not isinstance(data, Images):
        raise InputError(
            f"DeepStream's preprocessing is derived from an `images` data set, and `{options.data}` is none."
        )
    deepstream.check(data)
    named = (
        tables.class_names(options.labels) if options.labels else Companions(setting.model, setting.folder).classes()
    )
    classes = named if options.labels else data.class_names() or named
    return Uses(data={"images": options.data}, facts={"classes": classes}, local=True)


def _copy(engine: Engine, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in runtime_files(engine.folder):
        if path.name != META:
            shutil.copyfile(path, folder / path.name)


def run(options: PackageOptions, context: Context) -> None:
    engine, folder = context.inputs["engine"].engine, context.output("package")
    _require_support(options.format, engine.target.backend)
    if options.format == "triton":
        config, warnings = triton.configure(engine, context.facts["name"], options)
        files, home = {f"{context.facts['name']}/config.pbtxt": config}, folder / context.facts["name"] / "1"
    else:
        data = context.data["images"]
        assert isinstance(data, Images)
        if engine.meta["asked"] == "int8" and not engine.target.runtime.gpu:
            raise InputError("TensorRT cannot parse INT8 that was made for a CPU. Use the target `tensorrt`.")
        written, warnings = deepstream.configure(engine, data, context.facts["classes"], options)
        files, home = dict(written), folder
    _copy(engine, home)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")
    context.describe("package", format=options.format)
    context.warnings += warnings


PASS = Pass(PackageOptions, run, takes=("engine",), gives=("package",), prepare=prepare, awaits_gates=True)
