"""The runtimes that engines are built for. What each prefers is data here, so no pass asks which one it has."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from optimizer.errors import SetupError
from optimizer.system import cuda, host, tools


@dataclass(frozen=True)
class Runtime:
    module: str
    tools: tuple[str, ...]
    # A key of `calibration.schemes.SCHEMES`.
    scheme: str
    gpu: bool
    # The passes that the default pipeline lowers precision with: the first that the recipe has the data for.
    precisions: tuple[str, ...]
    # What building needs on a host with no GPU, or None where that cannot be done.
    offline_tools: tuple[str, ...] | None = None
    # Whether the build tries settings out on samples.
    tunes: bool = False


_TENSORRT = "optimizer.backends.tensorrt.backend"
_RTX = ("tensorrt-rtx", "polygraphy")
RUNTIMES = {
    "onnxruntime-cpu": Runtime("optimizer.backends.onnxruntime.cpu_backend", ("onnxruntime",), "cpu", False, ("int8",)),
    "onnxruntime-cuda": Runtime(
        "optimizer.backends.onnxruntime.cuda_backend",
        ("onnxruntime-gpu",),
        "tensorrt",
        True,
        ("fp16",),
        ("onnxruntime",),
        tunes=True,
    ),
    "tensorrt": Runtime(_TENSORRT, ("tensorrt", "polygraphy"), "tensorrt", True, ("fp16",)),
    "tensorrt-rtx": Runtime(_TENSORRT, _RTX, "tensorrt", True, ("fp16",), _RTX),
    "openvino": Runtime("optimizer.backends.openvino", ("openvino",), "openvino", False, ("int8",)),
    "litert": Runtime("optimizer.backends.litert.backend", ("ai-edge-litert",), "litert", False, ("int8",)),
}
AUTO = "auto"


def automatic() -> tuple[str, str]:
    """The backend that suits this host and is installed, and why."""
    if gpus := cuda.gpus():
        order = ["tensorrt", *["tensorrt-rtx"] * ("RTX" in gpus[0].name), "onnxruntime-cuda"]
        if usable := [name for name in order if all(map(tools.version, RUNTIMES[name].tools))]:
            return usable[0], f"this host has an {gpus[0].name}, and that is the fastest runtime installed for it"
        why = f"no runtime is installed for this host's {gpus[0].name} (`optimize doctor` names them)"
    else:
        why = "this host has no NVIDIA GPU"
    if "intel" not in host.cpu().lower():
        return "onnxruntime-cpu", f"{why}, and its CPU is not Intel's"
    if tools.version("openvino"):
        return "openvino", f"{why}, and its CPU is Intel's"
    return "onnxruntime-cpu", f"{why}, and openvino is not installed"


@dataclass(frozen=True)
class Node:
    """A machine of a cluster."""

    id: str
    cpus: int
    cpu: str
    gpus: tuple[cuda.Gpu, ...]
    packages: Mapping[str, str] = field(compare=False)
    # The digest of optimize's own code there.
    code: str | None = None


@dataclass(frozen=True)
class Target:
    name: str
    backend: str
    # Part of the name that the GPU must have, such as "L4".
    gpu: str | None = None
    # The GPU's index. Left out, it is the first that fits.
    device: int | None = None
    # Why `auto` chose it.
    reason: str | None = None
    # Where it runs, if not on this host.
    node: Node | None = None

    @property
    def gpus(self) -> tuple[cuda.Gpu, ...]:
        return self.node.gpus if self.node else cuda.gpus()

    @property
    def runtime(self) -> Runtime:
        return RUNTIMES[self.backend]

    @property
    def index(self) -> int | None:
        """The GPU that this target runs on here."""
        wanted = set((self.gpu or "").lower().replace("-", " ").split())
        for index, gpu in enumerate(self.gpus):
            if self.device in (None, index) and wanted <= set(gpu.name.lower().replace("-", " ").split()):
                return index
        return None

    def hardware(self) -> str:
        if not self.runtime.gpu:
            return self.node.cpu if self.node else host.cpu()
        return "no GPU" if self.index is None else str(self.gpus[self.index])

    def require(self) -> None:
        """Raise unless engines for this target can run here."""
        problems = []
        if self.runtime.gpu and self.index is None:
            wanted = f"an NVIDIA {self.gpu or 'GPU'}" + ("" if self.device is None else f" at index {self.device}")
            found = ", ".join(gpu.name for gpu in cuda.gpus()) or "none"
            defer = ", or build here with `build: {validate: deferred}`" if self.runtime.offline_tools else ""
            problems.append(f"target {self.name} needs {wanted}, and this host has {found}. Run where one is{defer}.")
        try:
            tools.require(self.runtime.tools, f"target {self.name}")
        except SetupError as error:
            problems.append(str(error))
        if problems:
            raise SetupError("\n".join(problems))
