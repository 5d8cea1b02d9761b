"""Which packages are installed, read from their metadata so that none is imported, and how to get one that is not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import metadata

from optimizer.runtime import SetupError

DISTRIBUTION = "recipe-optimizer"
GPU_RUNTIME = 'pip uninstall -y onnxruntime onnxruntime-gpu && pip install "onnxruntime-gpu[cuda,cudnn]"'


@dataclass(frozen=True)
class Package:
    """A distribution that an engine or a step needs."""

    name: str
    # Other distributions that provide it.
    alternatives: tuple[str, ...] = ()
    # Its own extras that a release's `requirements.txt` asks for, such as "[cuda]".
    extras: str = ""
    # The command that installs it. The default is `pip install NAME`.
    command: str | None = None

    def version(self, inventory: Mapping[str, str] | None = None) -> str | None:
        """Return its version on this host, or on the one that has this `inventory` of versions by name."""
        lookup = installed if inventory is None else inventory.get
        return next(filter(None, map(lookup, (self.name, *self.alternatives))), None)

    @property
    def install_command(self) -> str:
        return self.command or f"pip install {self.name}"


@cache
def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def too_new_for(tool: str, driver_cuda: str) -> str | None:
    """Return a message if the tool's build for CUDA 13 is installed, and the driver runs only `driver_cuda`."""
    if int(driver_cuda.split(".")[0]) >= 13 or not any(installed(f"{tool}-cu13{end}") for end in ("", "-bindings")):
        return None
    return (
        f"the installed {tool} is for CUDA 13, and the driver runs up to CUDA {driver_cuda}. Update the driver, or "
        f"run: pip uninstall -y {tool} {tool}-cu13 {tool}-cu13-libs {tool}-cu13-bindings && "
        f'pip install {tool}-cu12 "cuda-bindings<13"'
    )


def require(needed: Iterable[Package | str], purpose: str) -> None:
    """Raise a SetupError that says how to install those that are missing."""
    packages = [Package(each) if isinstance(each, str) else each for each in needed]
    if missing := [package for package in packages if package.version() is None]:
        names = ", ".join(package.name for package in missing)
        commands = " && ".join(dict.fromkeys(package.install_command for package in missing))
        where = f"In a checkout of {DISTRIBUTION}, run" if '".[' in commands else "Run"
        raise SetupError(f"{purpose} needs {names}, which is not installed. {where}: {commands}")
    rivals = ("onnxruntime", "onnxruntime-gpu")
    if any(package.name in rivals for package in packages) and all(map(installed, rivals)):
        raise SetupError(
            f"onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. Run: {GPU_RUNTIME}"
        )
