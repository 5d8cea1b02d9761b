"""What a backend is, and what it runs. `docs/writing-a-backend.md` shows how to add one."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from optimizer.runtime import Array, Feed, InputError, SetupError, Tensor, packages, plugins
from optimizer.runtime.engines import cuda
from optimizer.runtime.generation import GenerationConfig
from optimizer.runtime.generation.cache import Cache
from optimizer.runtime.job import JobSettings
from optimizer.runtime.packages import Package, too_new_for
from optimizer.runtime.profiles import Profile
from optimizer.runtime.settings import NOT_A_SETTING, Settings
from optimizer.runtime.tensors import with_hints

__all__ = ["Backend", "Engine", "Package", "Runner", "Settings"]

# The folders of an encoder and of its decoder.
STAGES = ("encoder", ".")
# In the first: the weights that both of their ONNX graphs read, such as an embedding table.
SHARED_WEIGHTS = "shared.data"


class Runner:
    """A loaded engine. Once it is made, it must not read the engine's files again."""

    # What its library raises for inputs that the model cannot compute. Any other error is the engine's own.
    input_errors: tuple[type[Exception], ...] = ()

    def run(self, feed: Feed) -> Feed:
        """Return outputs that are the caller's to keep. On a GPU, they stay there if any input is a `DeviceArray`."""
        raise NotImplementedError

    def device_timer(self, feed: Feed) -> Callable[[int], list[float]] | None:
        """On a GPU: put `feed` there, and return a function that times so many runs with no copies."""
        return None

    def fork(self) -> Runner | None:
        """Return a runner that another thread may call meanwhile, or this very one. With None, calls take turns."""
        return None

    def for_streams(self, streams: int) -> Runner | None:
        """Return another runner that is faster for so many calls at once, such as one that divides the cores."""
        return None

    def to_device(self, array: Array) -> Array:
        """On a GPU: return it as a `DeviceArray`, so that the outputs of a call that takes it stay there."""
        return array

    def take_rows(self, array: Array, rows: Array) -> Array:
        """Return these rows of an array that `to_device` or `run` gave, in the same memory."""
        return self.to_device(array[rows])

    def open_cache(self, fixed: Feed, capacity: int) -> Cache | None:
        """For a decoder: return a faster cache than the one that goes through `run`, for texts of so many tokens."""
        return None

    def close(self) -> None:
        """Free what it holds."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """All that is known of one kind of target. Register it under the entry-point group `optimizer.backends`.

    Its code is named as `module:name`, so that a server imports only the runner, and planning only the builder.
    """

    # Takes an `Engine`, and gives its `Runner`.
    runner: str
    # An `optimizer.api.Builder`.
    builder: str
    # What running an engine needs, its own library first, and what building one needs besides.
    packages: tuple[Package, ...]
    build_tools: tuple[str, ...] = ()
    gpu: bool = False
    # What building needs on a host with no GPU, or None where that cannot be done, and what to do then.
    offline_tools: tuple[str, ...] | None = None
    offline_advice: str = "It cannot build without one."
    # If not, it compiles PyTorch's program, which no pass but `fp16` has any effect on.
    reads_onnx: bool = True
    # Where `int8` puts Q/DQ nodes: "cpu", "openvino", "litert" or "tensorrt".
    scheme: str = "cpu"
    # The passes that the default pipeline lowers precision with: the first that the recipe has the data for.
    precisions: tuple[str, ...] = ("int8",)
    # Whether the build tries settings out on samples, and whether random ones will do.
    tunes: bool = False
    tunes_on_noise: bool = False
    # Whether an engine holds memory for the largest shapes of its profiles, so that wide ones cost it.
    reserves_memory: bool = True
    # Whether it multiplies in FP8, given a GPU that can, or else computes FP8's values exactly and slowly.
    fp8: Literal["kernels", "simulated"] | None = None
    # `target: auto` takes the installed backend of the lowest rank whose family is in the GPU's name,
    gpu_rank: int | None = None
    gpu_family: str = ""
    # or else the first that is for the CPU's maker, or else ONNX Runtime.
    cpu_maker: str | None = None
    # Whether Triton's backend for it takes batches of any size up to a limit.
    triton_batches: bool = True
    # The key under which DeepStream loads its engines, if it can.
    deepstream: Literal["model-engine-file", "onnx-file"] | None = None
    # The engine's settings that list more files to load, and those that mean native code when they are set.
    file_settings: tuple[str, ...] = ()
    native_settings: tuple[str, ...] = ()

    @property
    def tools(self) -> tuple[str, ...]:
        """The distributions that building and running an engine needs."""
        return (*(package.name for package in self.packages), *self.build_tools)

    def host_problems(self, target: str, gpu: str | None, device: int | None) -> list[str]:
        """Return why this host cannot run the target of that name, which asks for a GPU by its name or index."""
        problems: list[str] = []
        if self.gpu and (index := cuda.find_gpu(cuda.gpus(), gpu, device)) is not None:
            problems += filter(None, (too_new_for(each.name, cuda.gpus()[index].cuda) for each in self.packages))
        elif self.gpu:
            wanted = f"an NVIDIA {gpu or 'GPU'}" + ("" if device is None else f" at index {device}")
            found = ", ".join(each.name for each in cuda.gpus()) or "none"
            defer = ", or build here with `build: {validate: deferred}`" if self.offline_tools else ""
            problems.append(f"target {target} needs {wanted}, and this host has {found}. Run where one is{defer}.")
        return problems


def find_backend(name: str) -> Backend | None:
    return plugins.load(plugins.BACKENDS, name, Backend) if name in plugins.names(plugins.BACKENDS) else None


def all_backends() -> dict[str, Backend]:
    return {name: plugins.load(plugins.BACKENDS, name, Backend) for name in plugins.names(plugins.BACKENDS)}


_RunSettings = TypeVar("_RunSettings", bound=Settings)


class Engine(Settings):
    """A built engine's folder, with the part of its description that running it needs."""

    folder: Path = field(metadata=NOT_A_SETTING)
    # The whole description, as JSON.
    stored: Mapping[str, Any] = field(metadata=NOT_A_SETTING, repr=False)
    backend: str
    file: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    profiles: list[Profile]
    # What its builder returned, which it was validated under.
    settings: dict[str, Any]
    tf32: bool
    # A result depends on the rest of its batch.
    dynamic_int8: bool = False
    generation: GenerationConfig | None = None
    accepted: dict[str, list[int]] = field(default_factory=dict)
    folded: tuple[str, ...] = ()
    graphs: dict[str, dict[str, Any]] = field(default_factory=dict)
    # How raw items go through it. None where only its arrays are run.
    job: JobSettings | None = None

    @classmethod
    def at(cls, folder: Path, description: Mapping[str, Any]) -> Self:
        """Return the engine that this JSON describes. Raises a ValueError if that is damaged."""
        engine = cls.from_json(description, folder=folder, stored=description)
        return replace(engine, inputs=with_hints(engine.inputs, engine.accepted, engine.folded))

    @property
    def path(self) -> Path:
        """The file that its library opens."""
        return self.folder / self.file

    @property
    def untuned_job(self) -> JobSettings:
        return JobSettings.untuned(
            gpu=self.definition.gpu, generates=bool(self.generation), size=self.stored.get("bytes", 0)
        )

    @property
    def untuned_crop_job(self) -> JobSettings:
        """For a later one of `stages`. Each stream has an image's crops to itself, and few fit in a core's cache."""
        return self.untuned_job if self.definition.gpu else replace(self.untuned_job, batch_size=2)

    @property
    def file_names(self) -> list[str]:
        """The files that loading it opens, below its folder. A manifest may name a backend that is not installed."""
        stages = [posixpath.normpath(f"{folder}/{stage.get('file')}") for folder, stage in self.graphs.items()]
        keys = backend.file_settings if (backend := find_backend(self.backend)) else ()
        return [self.file, *stages, *(name for key in keys for name in self.settings.get(key, ()))]

    @property
    def stages(self) -> list[Self]:
        """The encoder and the decoder of an engine that has both, or else itself."""
        return [self.at(self.folder / name, self.graphs[name]) for name in STAGES] if self.graphs else [self]

    @property
    def definition(self) -> Backend:
        if (backend := find_backend(self.backend)) is None:
            raise InputError(
                f"the engine's backend, `{self.backend}`, is unknown. Install the release's requirements.txt, "
                "upgrade optimize, or copy the release again."
            )
        return backend

    @property
    def gpu_index(self) -> int | None:
        """The GPU that it runs on here. None on a CPU."""
        asked = self.settings.get("gpu"), self.settings.get("device")
        return cuda.find_gpu(cuda.gpus(), *asked) if self.definition.gpu else None

    def read_settings(self, kind: type[_RunSettings]) -> _RunSettings:
        """Return `settings` as the backend's own class. A field that is added to that later needs a default."""
        try:
            return kind.from_json(self.settings)
        except ValueError as error:
            raise InputError(f"the engine's settings are damaged ({error}). Copy or build it again.") from error

    def require_host(self) -> None:
        """Raise a SetupError unless this host has its device and its packages."""
        target, backend = self.stored.get("target") or self.backend, self.definition
        if problems := backend.host_problems(target, self.settings.get("gpu"), self.settings.get("device")):
            raise SetupError("\n".join(problems))
        packages.require(backend.packages, f"target {target}")
