"""The interface between passes and runtimes. A backend is a module with `build`, `load` and `survey`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, cast

from pydantic import BeforeValidator, Field

from optimizer.backends.description import EngineDescription
from optimizer.options import AnyCase, Options, Paths
from optimizer.storage import digests
from optimizer.system.targets import Target
from optimizer.tensors import signature
from optimizer.tensors.arrays import Feed
from optimizer.tensors.feeds import run_fitted
from optimizer.tensors.profiles import Profile

if TYPE_CHECKING:
    import onnx_ir as ir


def byte_count(value: Any) -> Any:
    """`512M`, `2GiB` and the like, in powers of two. A bare number is in MiB, as trtexec has it."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?b?|(b))?\s*", str(value), re.IGNORECASE)
    if found is None:
        raise ValueError(f"`{value}` is not a size. Write it like `512M` or `2GiB`.")
    return int(float(found[1]) * 1024 ** "bkmgt".index((found[2] or found[3] or "m").lower()))


Bytes = Annotated[int, BeforeValidator(byte_count, json_schema_input_type=str | float)]


class BuildOptions(Options):
    threads: int | None = Field(None, ge=1)
    """CPUs: threads for one inference. The default is one a core."""
    hint: Annotated[Literal["latency", "throughput"], AnyCase] = "latency"
    """openvino: give all cores to one request, or divide them between several."""
    tune: bool = True
    """GPUs: use CUDA graphs and faster forms of the layers. onnxruntime-cuda times each, and checks its outputs."""
    tf32: bool = False
    """GPUs: let FP32 layers multiply in TF32."""
    device: int | None = Field(None, ge=0)
    """GPUs: the index of the one to use, in place of the target's."""
    workspace: Bytes | None = None
    """TensorRT: the most scratch memory for a layer, such as `2GiB`."""
    optimization_level: int | None = Field(None, ge=0, le=5)
    """TensorRT: higher builds more slowly and may run faster."""
    sparsity: bool = False
    """TensorRT: use sparse kernels for weights that are already 2:4 sparse."""
    version_compatible: bool = False
    """TensorRT: let later releases of the same major version load the engine."""
    hardware_compatible: bool = False
    """TensorRT: let any Ampere or later GPU load the engine."""
    plugins: Paths = ()
    """TensorRT: plugin libraries. They are published with the engine, and loaded with it."""
    keep_onnx: bool = False
    """TensorRT: publish `parsed.onnx`, the graph that the builder was given, for the manifest's `trtexec` command."""


PARSED = "parsed.onnx"


def runtime_files(folder: Path) -> list[Path]:
    """What serving an engine needs: not the graphs and scales that lie beside it for other tools."""
    return [path for path in digests.files_in(folder) if not path.name.startswith(("calibration.", PARSED))]


@dataclass(frozen=True)
class Request:
    model: ir.Model
    # Where the engine's files go.
    folder: Path
    target: Target
    options: BuildOptions
    profiles: Sequence[Profile]
    # Batches at the typical shape, for a backend that tunes. They are never the data that gates read.
    samples: Sequence[Feed] = ()
    hints: Path | None = None
    # The engine is for a GPU elsewhere.
    offline: bool = False


@dataclass(frozen=True)
class Built:
    file: str
    runtime: str
    # What `load` needs in order to run the engine as it was validated.
    settings: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Survey:
    """What a runtime really made of a model."""

    # By ONNX node name. A node that the runtime says nothing of is absent.
    precisions: dict[str, str] = field(default_factory=dict)
    # Layers that only convert: {"name", "kind"}, the kind being "reformat" or "quantize".
    conversions: list[dict[str, str]] = field(default_factory=list)
    # Nodes that a GPU engine runs on the CPU.
    on_cpu: list[str] = field(default_factory=list)
    # The device computes FP16 nodes in FP32.
    emulates_half: bool = False


class Runner(Protocol):
    def run(self, feed: Feed) -> Feed: ...

    def resident(self, feed: Feed) -> Callable[[int], list[float]] | None:
        """On a GPU: put `feed` there, and return a function that times so many runs with no copies."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Engine:
    """A built engine's folder, with its description."""

    folder: Path
    description: EngineDescription

    @property
    def meta(self) -> dict[str, Any]:
        return self.description.to_json()

    @property
    def path(self) -> Path:
        """The file that the runtime opens."""
        return self.folder / self.description.file

    @property
    def files(self) -> list[Path]:
        """All that serving it needs."""
        return [path for path in runtime_files(self.folder) if path.name != "artifact.json"]

    @property
    def settings(self) -> Mapping[str, Any]:
        return self.description.settings

    @property
    def extra_files(self) -> list[str]:
        """The names of the files that loading it reads besides `path`, so that each must have a digest."""
        return list(self.settings.get("plugins", ()))

    @property
    def has_native_code(self) -> bool:
        """Whether loading it runs machine code that came with it."""
        return any(map(self.settings.get, ("plugins", "version_compatible")))

    @property
    def target(self) -> Target:
        backend = self.meta["backend"]
        return Target(
            self.meta.get("target") or backend, backend, self.settings.get("gpu"), self.settings.get("device")
        )

    @property
    def inputs(self) -> list[signature.Tensor]:
        return self.description.signature

    @property
    def profiles(self) -> list[Profile]:
        return self.description.profiles

    def load(self) -> Runner:
        self.target.require()
        return backend(self.target).load(self)

    def fitted(self, runner: Runner) -> Callable[[Feed], Feed]:
        """Runs batches of any size, split or padded as the engine needs."""
        inputs, profiles = self.inputs, self.profiles
        return lambda feed: run_fitted(runner.run, feed, inputs, profiles)


class Backend(Protocol):
    def build(self, request: Request) -> Built: ...

    def load(self, engine: Engine) -> Runner: ...

    def survey(self, engine: Engine) -> Survey: ...


def backend(target: Target) -> Backend:
    return cast("Backend", import_module(target.runtime.module))
