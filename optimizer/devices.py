"""Where the float model runs, for calibration and reference outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from optimizer import cuda, tools
from optimizer.api import Setting
from optimizer.options import AnyCase
from optimizer.targets import Target

DeviceOption = Annotated[Literal["auto", "cpu", "cuda"], AnyCase]


@dataclass(frozen=True)
class Device:
    kind: str
    # For the key. Any CPU stands for any other, so that a shared cache serves every host.
    name: str
    require: Callable[[], None] | None = None


def resolve(option: str, setting: Setting) -> Device:
    """`auto` is the GPU when a target needs one and ONNX Runtime can use it. The manifest says which it was."""
    wanted = any(target.runtime.gpu for target in setting.targets)
    if option == "cpu" or (option == "auto" and not (wanted and tools.installed("onnxruntime-gpu") and cuda.gpus())):
        return Device("cpu", "cpu")
    target = Target("`device: cuda`", "onnxruntime-cuda")
    return Device("cuda", target.hardware(), target.require)
