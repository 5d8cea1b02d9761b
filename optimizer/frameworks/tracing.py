"""PyTorch's older exporter. It reads TorchScript, and converts some models that the newer cannot."""

import site
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
import onnx_ir as ir
import torch

from optimizer.runtime import Feed, InputError

_LAST_OPSET = 20


def _lost_branches(caught: Sequence[warnings.WarningMessage]) -> list[str]:
    """Return the places in the user's own code where a tensor's value became a constant.

    A library's, such as torchvision's assertions, are left to the checks against the module.
    """
    libraries = (*site.getsitepackages(), site.getusersitepackages(), str(Path(torch.__file__).parents[1]))
    frozen = (w for w in caught if w.category is torch.jit.TracerWarning and "Converting a tensor" in str(w.message))
    return [f"{Path(w.filename).name}:{w.lineno}" for w in frozen if not w.filename.startswith(libraries)]


@contextmanager
def _exact_image_sizes() -> Iterator[None]:
    """Have torchvision's detectors work out an image's new size in FP64 while they are traced, as they do when run.

    Their own traced code uses FP32, which makes about one image in seven a pixel smaller or larger.
    """
    if (transform := sys.modules.get("torchvision.models.detection.transform")) is None:
        yield
        return
    own = transform._resize_image_and_masks

    def resize(image: Any, least: int, most: int, target: Any = None, fixed_size: Any = None) -> Any:
        if fixed_size is not None or not torch.jit.is_tracing():
            return own(image, least, most, target, fixed_size)
        sides = torch._shape_as_tensor(image)[-2:].double()
        limits = torch.tensor([least, most], dtype=torch.float64)
        new = (sides * (limits / torch.stack([sides.min(), sides.max()])).min()).long()
        return torch.nn.functional.interpolate(image[None], (new[0], new[1]), mode="bilinear")[0], target

    with patch.object(transform, "_resize_image_and_masks", resize):
        yield


def to_onnx(
    module: Any, feed: Feed, axes: Mapping[str, Mapping[int, str]], outputs: Sequence[str], opset: int
) -> ir.Model:
    if opset > _LAST_OPSET:
        raise InputError(f"this model exports at opset {_LAST_OPSET} at most. Lower `export.opset`.")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught, _exact_image_sizes():
        warnings.simplefilter("always")
        try:
            torch.onnx.export(
                module,
                tuple(map(torch.tensor, feed.values())),
                path := f"{folder}/model.onnx",
                dynamo=False,
                input_names=list(feed),
                output_names=list(outputs),
                dynamic_axes={name: dict(dims) for name, dims in axes.items()},
                opset_version=opset,
            )
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"PyTorch cannot export the model: {cause}") from error
        model = ir.from_proto(onnx.load(path))
    if lost := _lost_branches(caught):
        raise InputError(f"{lost[0]} branches on a tensor's value, and tracing keeps one side. Use tensor operations.")
    # This exporter states an output's axes as it saw them, dynamic or not.
    for value in model.graph.outputs:
        value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    return model
