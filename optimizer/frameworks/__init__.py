"""Where models come from. A framework is a module with two functions.

export(Request) -> Exported             converts the model to ONNX
load(Request, input names) -> Runner    runs the model as it was trained, to hold the export against
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from optimizer.core.options import InputPath, Names, Options, Paths
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import Array, Feed, InputError, Signature

if TYPE_CHECKING:
    import onnx_ir as ir

# A model in its own framework. It gives its outputs in the order of the export's, and raises what the framework does.
SourceRunner = Callable[[Feed], list[Array]]


class ModelRefusal(InputError):
    """ONNX Runtime cannot run the FP32 model, or not on these inputs."""


class InputSpec(Options):
    shape: tuple[int | str, ...]
    """Sizes, and a name for each dynamic axis."""
    dtype: str = Field("float32", pattern=r"^(float(16|32|64)|u?int8|int(16|32|64)|bool)$")
    """NumPy's name for the type."""
    example: tuple[int, ...] | None = None
    """The shape to trace with, where the model is particular about a dynamic axis."""


class ExportOptions(Options):
    inputs: dict[str, InputSpec] | None = None
    """PyTorch: the inputs in order. The default is the model's example, or else what the data implies. ONNX, Paddle and
    TensorFlow: shapes in place of those that the model states."""
    outputs: Names = ()
    """PyTorch: names for the outputs, in order. Hugging Face: the outputs to keep."""
    dynamic_axes: dict[str, dict[int, str]] | None = None
    """PyTorch: for each input, its dynamic axes and their names. The default is axis 0 of each, and a text's length."""
    opset: int = Field(18, ge=18, le=26)
    """The ONNX opset to export at."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for `net.py:build`, `from_pretrained` or `timm.create_model`."""
    weights: InputPath | None = None
    """`net.py:Class`: a state dict, safetensors or a Lightning checkpoint to load. None of its code is run."""
    architecture: str | None = None
    """Hugging Face: the class to load, such as `T5EncoderModel`, in place of the one in the config."""
    file: str | None = None
    """Hugging Face: an ONNX file of the repository to take, in place of exporting its PyTorch weights."""
    pooling: Literal["mean", "cls", "max", "lasttoken", "none"] | None = None
    """Text encoders: give one `embedding` a text. The default is what a Sentence Transformers model states."""
    tower: Literal["image", "text"] | None = None
    """Hugging Face: which encoder of a model that has both, such as CLIP. The default follows the data."""
    generation: dict[str, Any] = Field(default_factory=dict)
    """Keys of `generation_config.json` in place of the model's own, such as `num_beams` or `language`."""
    ignore: Names = ()
    """Keys of the model's files that you know to change nothing, and which would otherwise stop the run."""
    python: str | None = None
    """Paddle: an interpreter that has paddlepaddle and paddle2onnx. The default is one set up on first use."""
    files: Paths = ()
    """More files or folders that the model depends on."""
    cache: bool = False
    """`net.py:build`: it reads nothing but its own file, `args` and `files`, so it runs only when those change."""
    tolerance: float = Field(1e-3, gt=0)
    """The relative error allowed between ONNX Runtime's outputs and the framework's."""


@dataclass(frozen=True)
class ModelSource:
    """What a recipe's `model` is: its framework, the tools that it needs, and where it is."""

    framework: str
    tools: tuple[str, ...] = ()
    path: Path | None = None
    # A function, a repository or a timm model.
    name: str | None = None
    revision: str | None = None

    @property
    def reference(self) -> str:
        """What `ModelFiles` takes."""
        return f"hf://{self.name}@{self.revision}" if self.revision else str(self.path)

    @property
    def is_code(self) -> bool:
        """Whether it is a function of the user's, which may read anything."""
        return self.framework == "torch_code"


@dataclass(frozen=True)
class ImageInput:
    """What the preprocessing gives a model of images."""

    # The height and width, if they are fixed. With neither this nor `varies`, the model's config decides.
    size: tuple[int, int] | None = None
    varies: bool = False
    # It is padded, so it needs a mask.
    masked: bool = False


@dataclass(frozen=True)
class ExportRequest:
    """What a framework's `export` gets. `folder` is the recipe's."""

    source: ModelSource
    options: ExportOptions
    folder: Path
    files: ModelFiles
    # A folder that outlives the step.
    hints: Path | None = None
    # The inputs that the recipe's data implies, for a model that gives no example. A name may be empty.
    data_inputs: Signature = ()
    images: ImageInput = field(default_factory=ImageInput)
    tower: str | None = None
    # The digest that the traced program of `net.py:build` must have, if the export is keyed by it.
    program: str | None = None
    # Export it with its cache.
    generates: bool = False
    # What the recipe's targets read: the ONNX graph, PyTorch's program, or both.
    needs_onnx: bool = True
    needs_program: bool = False


@dataclass(frozen=True)
class Exported:
    """What a framework's `export` returns."""

    model: ir.Model
    # Inputs, each with the framework's own outputs for them.
    checks: Sequence[tuple[Feed, Feed]] = ()
    # The external weights of an ONNX file.
    discovered: set[Path] = field(default_factory=set)
    notes: dict[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    # Input shapes for random data, if the model refuses the usual ones.
    accepted: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # PyTorch's program, and if `model` only stands in for that, why.
    program: Any = None
    opaque: str | None = None


def exporter(source: ModelSource) -> Callable[[ExportRequest], Exported]:
    """Return the `export` function of the source's framework, which is imported only now."""
    found: Callable[[ExportRequest], Exported] = import_module(f"{__name__}.{source.framework}").export
    return found


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    """Load the source in its own framework. `inputs` are the names of its export's inputs, in order."""
    runner: SourceRunner = import_module(f"{__name__}.{request.source.framework}").load(request, inputs)
    return runner
