"""A target: a backend, and the device that it is to run on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from optimizer.core.system import host, tools
from optimizer.runtime import SetupError, plugins
from optimizer.runtime.engines import Backend, all_backends, cuda

AUTO, DEFAULT_BACKEND = "auto", "onnxruntime-cpu"
_FP8_CAPABILITY = (8, 9)


def automatic() -> tuple[str, str]:
    """Return the backend that suits this host and is installed, and why."""
    installed = {name: row for name, row in all_backends().items() if all(map(tools.version, row.tools))}
    if gpus := cuda.gpus():
        gpu = gpus[0].name
        ranked = [(row.gpu_rank, name) for name, row in installed.items() if row.gpu_rank and row.gpu_family in gpu]
        if ranked:
            _, best = min(ranked)
            return best, f"this host has an {gpu}, and that is the fastest runtime installed for it"
        why = f"no runtime is installed for this host's {gpu} (`optimize doctor` names them)"
    else:
        why = "this host has no NVIDIA GPU"
    makers = {name: row.cpu_maker for name, row in all_backends().items() if row.cpu_maker}
    for name, maker in makers.items():
        if maker.lower() not in host.cpu().lower():
            why += f", and its CPU is not {maker}'s"
        elif name not in installed:
            why += f", and {name} is not installed"
        else:
            return name, f"{why}, and its CPU is {maker}'s"
    return DEFAULT_BACKEND, why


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
    def definition(self) -> Backend:
        return plugins.load(plugins.BACKENDS, self.backend, Backend)

    @property
    def index(self) -> int | None:
        """The GPU that this target runs on here."""
        return cuda.find_gpu(self.gpus, self.gpu, self.device)

    @property
    def lacks_fp8(self) -> str | None:
        """Why it has no FP8 kernels. A GPU that is not here is taken to have them."""
        if self.definition.fp8 != "kernels":
            return f"{self.backend} has no FP8 kernels"
        version = tools.version(self.definition.tools[0], self.node.packages if self.node else None) or ""
        if version.startswith("8."):
            return "TensorRT 8 has no FP8"
        if self.index is not None and tuple(map(int, self.gpus[self.index].capability.split("."))) < _FP8_CAPABILITY:
            return f"FP8 needs an Ada or later GPU, and this is an {self.gpus[self.index]}"
        return None

    def hardware(self) -> str:
        if not self.definition.gpu:
            return self.node.cpu if self.node else host.cpu()
        return "no GPU" if self.index is None else str(self.gpus[self.index])

    def require(self) -> None:
        """Raise unless engines for this target can run here."""
        problems = self.definition.host_problems(self.name, self.gpu, self.device)
        try:
            tools.require(self.definition.tools, f"target {self.name}")
        except SetupError as error:
            problems.append(str(error))
        if problems:
            raise SetupError("\n".join(problems))
