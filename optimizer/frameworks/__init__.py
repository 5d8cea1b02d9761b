"""Where models come from. A framework is a module with `export`, which gives ONNX and proof that it is faithful."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from optimizer import usercode
from optimizer.arrays import Feed
from optimizer.errors import InputError
from optimizer.options import Names, Options, Paths, locate

if TYPE_CHECKING:
    import onnx_ir as ir


class InputSpec(Options):
    shape: tuple[int | str, ...]
    """Sizes, and a name for each dynamic axis."""
    dtype: str = Field("float32", pattern=r"^(float(16|32|64)|u?int8|int(16|32|64)|bool)$")
    example: tuple[int, ...] | None = None
    """The shape to trace with, where the model is particular about a dynamic axis."""


class ExportOptions(Options):
    inputs: dict[str, InputSpec] | None = None
    """PyTorch: the inputs in order. The default is the model's example, or else what the data implies."""
    outputs: Names = ()
    """PyTorch: names for the outputs, in order. Hugging Face: the outputs to keep."""
    dynamic_axes: dict[str, dict[int, str]] | None = None
    """PyTorch: for each input, its dynamic axes and their names. The default is axis 0 of each, and a text's length."""
    opset: int = Field(18, ge=18, le=26)
    """PyTorch: the ONNX opset."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `net.py:build`, `from_pretrained` or `timm.create_model`."""
    architecture: str | None = None
    """Hugging Face: the class to load, such as `T5EncoderModel`, in place of the one in the config."""
    files: Paths = ()
    """More files that the model depends on, where a native library opens them."""
    tolerance: float = Field(1e-3, gt=0)
    """The relative error allowed between ONNX Runtime's outputs and the framework's."""


@dataclass(frozen=True)
class Source:
    """A recipe's `model`, understood."""

    framework: str
    tools: tuple[str, ...] = ()
    path: Path | None = None
    # A function, a repository or a timm model.
    name: str | None = None
    revision: str | None = None


@dataclass(frozen=True)
class Request:
    source: Source
    options: ExportOptions
    folder: Path
    # The inputs that the recipe's data implies.
    outline: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Exported:
    model: ir.Model
    # Inputs, each with the framework's own outputs for them.
    checks: Sequence[tuple[Feed, Feed]] = ()
    discovered: set[Path] = field(default_factory=set)
    notes: dict[str, Any] = field(default_factory=dict)


_TORCH = ("torch", "onnxscript")


def identify(model: str, folder: Path) -> Source:
    scheme, separator, name = model.partition("://")
    if separator and scheme in ("hf", "timm"):
        name, _, revision = name.partition("@")
        tools = ("timm" if scheme == "timm" else "transformers", *_TORCH)
        return Source("timm_hub" if scheme == "timm" else "huggingface", tools, name=name, revision=revision or None)
    kinds = "an `.onnx` or `.pt2` file, `net.py:build`, a Hugging Face folder, `hf://org/name` or `timm://name`"
    if separator:
        raise InputError(f"`{scheme}://` is not a source of models. Give {kinds}.")
    location, function = usercode.split(model, "build")
    try:
        path = locate(location, folder)
    except ValueError as error:
        raise InputError(str(error)) from error
    if (path / "config.json").is_file():
        return Source("huggingface", ("transformers", *_TORCH), path)
    match path.suffix.lower() if path.is_file() else None:
        case ".onnx":
            return Source("onnx_file", ("onnx",), path)
        case ".pt2":
            return Source("pytorch", _TORCH, path)
        case ".py":
            usercode.check(path, function)
            return Source("pytorch", _TORCH, path, function)
    raise InputError(f"{path.name} is not a kind of model that can be read. Give {kinds}.")


def exporter(source: Source) -> Callable[[Request], Exported]:
    found: Callable[[Request], Exported] = import_module(f"{__name__}.{source.framework}").export
    return found
