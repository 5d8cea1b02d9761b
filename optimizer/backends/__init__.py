"""The interface between passes and runtimes.

A backend is a module that holds a `Backend`, and a row in `optimizer.system.runtimes.RUNTIMES`. Planning and `verify`
import every such module, so it imports its runtime, and onnx, only inside functions.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from threading import local
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Self, TypeVar, cast

from pydantic import BeforeValidator, Field, ValidationError

from optimizer.backends.description import Conversion, EngineDescription
from optimizer.backends.sharing import Runner as Runner
from optimizer.backends.sharing import Shared
from optimizer.backends.timing import LayerTime, Timer
from optimizer.errors import InputError
from optimizer.options import Options
from optimizer.storage import digests
from optimizer.storage.records import Record
from optimizer.system.lazy import np
from optimizer.system.runtimes import RUNTIMES
from optimizer.system.targets import Target
from optimizer.tensors import generation, signature
from optimizer.tensors.arrays import Feed
from optimizer.tensors.generation import MASK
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
    # The keys of `build` that several backends read. A backend declares its own in a subclass.
    threads: int | None = Field(None, ge=1)
    """CPUs: threads for one inference. The default is one a core."""
    tune: bool = True
    """GPUs: use CUDA graphs and faster forms of the layers. Where there is a choice, each is timed and checked."""
    tf32: bool = False
    """GPUs: let FP32 layers multiply in TF32."""
    device: int | None = Field(None, ge=0)
    """GPUs: the index of the one to use, in place of the target's."""


OwnOptions = TypeVar("OwnOptions", bound=BuildOptions)
PARSED = "parsed.onnx"
TIMED_TOKENS = 32
# The folders of an encoder and of its decoder.
STAGES = ("encoder", ".")


def runtime_files(folder: Path) -> list[Path]:
    """What serving an engine needs: not the graphs and scales that lie beside it for other tools."""
    return [path for path in digests.files_in(folder) if not path.name.startswith(("calibration.", PARSED))]


class Settings(Record):
    """What `load` needs in order to run an engine as it was validated. A backend declares its own in a subclass.

    A field that is added later needs a default, since stored releases lack it.
    """

    @classmethod
    def of(cls, engine: Engine) -> Self:
        return cls.model_validate(engine.description.settings)


@dataclass(frozen=True, kw_only=True)
class Request(Generic[OwnOptions]):
    """What `build` gets."""

    # The backend may change it.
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


@dataclass(frozen=True)
class Built:
    """What `build` returns."""

    # The name of the file that the runtime opens.
    file: str
    # The name and version of the tool that built it.
    runtime: str
    settings: Settings
    # For the step's entry in the manifest.
    notes: dict[str, Any] = field(default_factory=dict)
    # Those that the engine has, where the runtime decides that.
    profiles: list[Profile] | None = None
    # Quantised nodes that the build has moved to float, with why.
    in_float: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Survey:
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


@dataclass(frozen=True)
class Engine:
    """A built engine's folder, with its description."""

    folder: Path
    description: EngineDescription

    @property
    def path(self) -> Path:
        """The file that the runtime opens."""
        return self.folder / self.description.file

    @property
    def files(self) -> list[Path]:
        """All that serving it needs."""
        return [path for path in runtime_files(self.folder) if path.name != "artifact.json"]

    @property
    def extra_files(self) -> list[str]:
        """The names of the files that loading it reads besides `path`, so that each must have a digest.

        Every backend is asked, here and below, since a manifest may name one that this installation lacks.
        """
        keys = sorted({key for known in all_backends() for key in known.file_settings})
        parts = [posixpath.normpath(f"{folder}/{part.file}") for folder, part in self.description.graphs.items()]
        return parts + [name for key in keys for name in self.description.settings.get(key, ())]

    @property
    def has_native_code(self) -> bool:
        """Whether loading it runs machine code that came with it."""
        return any(self.description.settings.get(key) for known in all_backends() for key in known.native_settings)

    @property
    def target(self) -> Target:
        described = self.description
        # Only an entry of a manifest has the target's name.
        name = getattr(described, "target", None) or described.backend
        return Target(
            name, described.backend, gpu=described.settings.get("gpu"), device=described.settings.get("device")
        )

    @property
    def inputs(self) -> list[signature.Tensor]:
        return self.description.signature

    @property
    def profiles(self) -> list[Profile]:
        return self.description.profiles

    def load(self) -> Runner:
        self.target.require()
        try:
            return self.runner(backend(self.target).load)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            raise InputError(
                f"the engine's setting `{name}` is damaged ({problem['msg']}). Copy or build the release again."
            ) from error

    def runner(self, load_graph: Callable[[Engine], Runner]) -> Runner:
        """Of the whole engine, given a way to run each of its `graphs`."""
        return _EncoderDecoder(self.graphs, load_graph) if self.description.graphs else load_graph(self)

    def fitted(self, runner: Runner) -> Callable[[Feed], Feed]:
        """Runs batches of any size, split or padded as the engine needs."""
        return self.description.judged(runner.run, self.profiles)

    def timed(self, runner: Runner, feed: Feed, tokens: int = TIMED_TOKENS) -> Callable[[], object]:
        """The work whose time counts: one call, or generating so many tokens."""
        if self.description.generation is None:
            return partial(runner.run, feed)
        decoder = self.description.decoder(runner.run, self.profiles)
        feed = feed | {MASK: np.ones_like(feed[MASK])} if MASK in feed else feed
        return lambda: sum(1 for _ in islice(decoder.steps(feed), len(decoder.settings.forced) + tokens))

    def resident(self, runner: Runner, feed: Feed) -> Timer | None:
        return None if self.description.generation else runner.resident(feed)

    @property
    def graphs(self) -> list[Engine]:
        """The encoder and the decoder of an engine that has both, or else itself."""
        graphs = self.description.graphs
        return [Engine(self.folder / name, graphs[name]) for name in STAGES] if graphs else [self]

    def survey(self) -> Survey:
        found = [backend(self.target).survey(graph) for graph in self.graphs]
        return Survey(
            {name: built for each in found for name, built in each.precisions.items()},
            [conversion for each in found for conversion in each.conversions],
            [name for each in found for name in each.on_cpu],
            any(each.emulates_half for each in found),
        )


class _EncoderDecoder(Runner):
    """Runs as the one graph that both were cut from. A text's first call, whose cache is empty, runs the encoder."""

    def __init__(self, graphs: Sequence[Engine], load_graph: Callable[[Engine], Runner]) -> None:
        self._graphs = graphs
        self._runners = [Shared(load_graph(graph)) for graph in graphs]
        self._thread = local()

    def run(self, feed: Feed) -> Feed:
        encoder, decoder = self._graphs
        if not feed[generation.cache(decoder.inputs)[0].name].size:
            self._thread.encoded = self._runners[0].run({tensor.name: feed[tensor.name] for tensor in encoder.inputs})
        given = feed | self._thread.encoded
        return self._runners[1].run({tensor.name: given[tensor.name] for tensor in decoder.inputs})

    def fork(self) -> Runner:
        return self

    def close(self) -> None:
        for runner in self._runners:
            runner.close()


@dataclass(frozen=True, kw_only=True)
class Backend:
    """All that the passes know of a runtime, beside its row in `RUNTIMES`."""

    # Writes the engine's files.
    build: Callable[[Request[Any]], Built]
    load: Callable[[Engine], Runner]
    survey: Callable[[Engine], Survey]
    # Each layer's time in each of so many runs on a feed. None where the runtime does not tell.
    profile: Callable[[Engine, Feed, int], list[LayerTime]] | None = None
    # Its keys of `build`. The entry accepts those of every backend, since one entry may serve several targets.
    options: type[BuildOptions] = BuildOptions
    # None where Triton cannot load its engines.
    triton: Callable[[Engine], TritonSettings] | None = None
    # Whether Triton's backend for it takes batches of any size up to a limit.
    triton_batches: bool = True
    # The key under which DeepStream loads its engines, if it can.
    deepstream: Literal["model-engine-file", "onnx-file"] | None = None
    # The fields of its `Settings` that list more files to load, and those that mean native code when they are set.
    file_settings: tuple[str, ...] = ()
    native_settings: tuple[str, ...] = ()
    # Modules that `benchmark` imports first, so that their memory is not counted as the engine's.
    preload: tuple[str, ...] = ()


def backend(target: Target) -> Backend:
    return cast("Backend", resolve_name(target.runtime.backend))


def all_backends() -> list[Backend]:
    return [resolve_name(runtime.backend) for runtime in RUNTIMES.values()]
