"""Where the float model runs, for calibration and reference outputs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import Thread
from typing import Annotated, Literal

from optimizer.api import Setting
from optimizer.core.options import AnyCase
from optimizer.core.system import tools
from optimizer.core.system.targets import Target
from optimizer.runtime import SetupError
from optimizer.runtime.engines import cuda

DeviceOption = Annotated[Literal["auto", "cpu", "cuda"], AnyCase]


@dataclass(frozen=True)
class Device:
    kind: str
    # For the key. Any CPU stands for any other, so that a shared cache serves every host.
    name: str
    require: Callable[[], None] | None = None


def resolve(option: str, setting: Setting) -> Device:
    """Return the device for this option. `auto` is the GPU when a target needs one and ONNX Runtime can use it."""
    hosts = [Target("`device: cuda`", "onnxruntime-cuda", node=t.node) for t in setting.targets if t.definition.gpu]
    able = [t for t in hosts if tools.version("onnxruntime-gpu", t.node.packages if t.node else None) and t.gpus]
    if option == "cpu" or (option == "auto" and not able):
        return Device("cpu", "cpu")
    target = next(iter(able), Target("`device: cuda`", "onnxruntime-cuda", node=setting.targets[0].node))
    return Device("cuda", target.hardware(), target.require)


def start_in_background(kind: str) -> None:
    """Start the GPU in the background, since that takes as long as the imports that a step begins with."""

    def start() -> None:
        # The session that needs the GPU reports what is wrong with it.
        with suppress(SetupError):
            cuda.use(0)

    if kind == "cuda":
        Thread(target=start, daemon=True).start()
