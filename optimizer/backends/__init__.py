"""How engines are built: what a `Backend`'s `builder` takes and gives.

Planning imports every builder's module, so such a module imports onnx and its runtime only inside functions.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeVar

from pydantic import BeforeValidator, Field

from optimizer.backends.description import Conversion
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.timing import LayerTime
from optimizer.core.options import Options
from optimizer.core.system.targets import Target
from optimizer.runtime import Feed, plugins
from optimizer.runtime.engines import Backend
from optimizer.runtime.profiles import Profile
from optimizer.runtime.settings import Settings

if TYPE_CHECKING:
    import onnx_ir as ir


def parse_bytes(value: Any) -> Any:
    """Read `512M`, `2GiB` and the like, in powers of two. A bare number is in MiB, as trtexec has it."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?b?|(b))?\s*", str(value), re.IGNORECASE)
    if found is None:
        raise ValueError(f"`{value}` is not a size. Write it like `512M` or `2GiB`.")
    return int(float(found[1]) * 1024 ** "bkmgt".index((found[2] or found[3] or "m").lower()))


Bytes = Annotated[int, BeforeValidator(parse_bytes, json_schema_input_type=str | float)]


class BuildOptions(Options):
    # The keys of `build` that several backends read. A backend declares its own in a subclass.
    threads: int | None = Field(None, ge=1)
    """CPUs: threads for one inference. The default is one a core."""
    tune: bool = True
    """GPUs: use CUDA graphs and faster forms of the layers. Where there is a choice, each is timed and checked. On ONNX
    Runtime, also fuse a decoder's attention."""
    tf32: bool = False
    """GPUs: let FP32 layers multiply in TF32."""
    device: int | None = Field(None, ge=0)
    """GPUs: the index of the one to use, in place of the target's."""


OwnOptions = TypeVar("OwnOptions", bound=BuildOptions)


@dataclass(frozen=True, kw_only=True)
class BuildRequest(Generic[OwnOptions]):
    """What `build` gets."""

    # The backend may change it. Its weights lie in files that are not published.
    model: ir.Model
    # Where the engine's files go.
    folder: Path
    target: Target
    options: OwnOptions
    profiles: Sequence[Profile]
    # Batches at the typical shape, for a backend that tunes. They are never the data that gates read.
    samples: Sequence[Feed] = ()
    # For a runtime that reads no ONNX: PyTorch's program, and the precision to compile it in.
    program: Path | None = None
    precision: str | None = None
    # Each compute node's share of the work.
    shares: Mapping[str, float] = field(default_factory=dict)
    # Its server takes the first of two profiles that suit a batch alike.
    ties_to_first: bool = False
    hints: Path | None = None
    # The engine is for a GPU elsewhere.
    offline: bool = False
    # For a decoder that may be rewritten for this version of its runtime: the most tokens of a text.
    context: int | None = None


@dataclass(frozen=True)
class Built:
    """What `build` returns."""

    # The name of the file that the runtime opens.
    file: str
    # The name and version of the backend's first package, with a space between them.
    runtime: str
    # What its runner needs in order to run it as it was validated.
    settings: Settings = field(default_factory=Settings)
    # For the step's entry in the manifest.
    notes: dict[str, Any] = field(default_factory=dict)
    # Those that the engine has, where the runtime decides that.
    profiles: list[Profile] | None = None
    # Quantised nodes that the build has moved to float, with why.
    in_float: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    # Its `inputs` and `outputs` as JSON, if they are not the model's. Only a decoder's cache and mask may differ.
    ports: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Inspection:
    """What a runtime really made of a model."""

    # By ONNX node name. A node that the runtime says nothing of is absent.
    precisions: dict[str, str] = field(default_factory=dict)
    conversions: list[Conversion] = field(default_factory=list)
    # Nodes that a GPU engine runs on the CPU.
    on_cpu: list[str] = field(default_factory=list)
    # The device computes FP16 or FP8 nodes in FP32.
    emulates_half: bool = False


@dataclass(frozen=True)
class TritonSettings:
    """An engine's settings in the words of Triton Inference Server."""

    backend: str
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # The parameters of each GPU execution accelerator, by its name.
    accelerators: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Triton must be told of the engine's profiles, and of its inputs that are shapes.
    has_profiles: bool = False
    # The model's types that the engine holds as others.
    types: Mapping[str, str] = field(default_factory=dict)
    # It takes a scalar as one value on one axis, which is the only way that a configuration can state one.
    has_scalars: bool = False
    # The settings that Triton has no words for.
    warnings: Sequence[str] = ()


NO_CUDA_GRAPHS = "the engine was timed with CUDA graphs, which this configuration leaves off, so it may be slower"


@dataclass(frozen=True, kw_only=True)
class Builder:
    """The compiler's half of a backend's code."""

    # Writes the engine's files.
    build: Callable[[BuildRequest[Any]], Built]
    # Its keys of `build`. The entry accepts those of every backend, since one entry may serve several targets.
    options: type[BuildOptions] = BuildOptions
    # Says what the runtime made of each node. None where it does not tell.
    inspect: Callable[[BuiltEngine], Inspection] | None = None
    # Gives each layer's time in each of so many runs on a feed. None where the runtime does not tell.
    profile: Callable[[BuiltEngine, Feed, int], list[LayerTime]] | None = None
    # None where Triton cannot load its engines.
    triton: Callable[[BuiltEngine], TritonSettings] | None = None


def builder_of(backend: Backend) -> Builder:
    found: Builder = plugins.resolve(backend.builder, "a backend's builder")
    return found


def inspect_engine(engine: BuiltEngine) -> Inspection:
    """Return what the runtime made of all the engine's stages."""
    inspect = builder_of(engine.definition).inspect
    found = list(map(inspect, engine.stages)) if inspect else []
    return Inspection(
        {name: built for each in found for name, built in each.precisions.items()},
        [conversion for each in found for conversion in each.conversions],
        [name for each in found for name in each.on_cpu],
        any(each.emulates_half for each in found),
    )
