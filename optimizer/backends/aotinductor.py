"""PyTorch's own compiler. The engine is a `.pt2` package, which `torch._inductor.aoti_load_package` opens."""

import shutil
import sys
from typing import Any

from calibration.precisions import BF16, FP16
from optimizer.backends import Builder, BuildOptions, BuildRequest, Built
from optimizer.backends.layers import opt_shapes
from optimizer.core.tensors import feeds
from optimizer.core.tensors.description import describe_model
from optimizer.runtime import SetupError, StepError, np
from optimizer.runtime.tensors import tensors_from_json

FILE = "model.pt2"
_TYPES = {FP16.name: "float16", BF16.name: "bfloat16"}


def _autocast_module(program: Any, dtype: Any, device: Any) -> Any:
    """Return a module with the program's inputs and outputs, whose products and their weights are in `dtype`."""
    import torch
    from torch.export.passes import move_to_device_pass

    from optimizer.frameworks import programs

    program = move_to_device_pass(program, device)
    products = ("linear", "conv1d", "conv2d", "conv3d", "addmm", "matmul")
    for node in list(program.graph.nodes) if dtype else ():
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            program.graph.erase_node(node)
        name = program.graph_signature.inputs_to_parameters.get(node.name)
        if name and all(getattr(user.target, "_opname", "") in products for user in node.users):
            program.state_dict[name] = torch.nn.Parameter(program.state_dict[name].to(dtype), requires_grad=False)
    call, types = programs.as_function(program), [tensor.dtype for tensor in programs.io_tensors(program)[1]]

    class Autocast(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Any) -> list[Any]:
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                results = call(*tensors)
            return [result.to(own) for result, own in zip(results, types, strict=True)]

    return Autocast()


def build(request: BuildRequest[BuildOptions]) -> Built:
    import torch

    from optimizer.frameworks import programs
    from optimizer.runtime.engines.aotinductor import InductorSettings, torch_device

    if sys.platform != "win32" and not (shutil.which("g++") or shutil.which("clang++")):
        raise SetupError("aotinductor needs a C++ compiler. Install g++.")
    device = torch_device(request.target.index or 0 if request.target.definition.gpu else None)
    program = torch.export.load(request.program)
    inputs = tensors_from_json(describe_model(request.model)["inputs"])
    traced = programs.io_tensors(program)[0]
    typical = feeds.fill_shapes(inputs, 2, 64) | opt_shapes(request.profiles)
    free = [[axis for axis, size in enumerate(tensor.shape) if not str(size).isdecimal()] for tensor in traced]
    # The tracer takes an axis of size 1 to be fixed.
    shapes = {
        t.name: [max(size, 2) if axis in axes else size for axis, size in enumerate(typical[t.name])]
        for t, axes in zip(inputs, free, strict=True)
    }
    feed = feeds.random_feed(inputs, shapes, np.random.default_rng(0))
    example = tuple(torch.tensor(array, device=device) for array in feed.values())
    dtype = getattr(torch, _TYPES[request.precision]) if request.precision else None
    dynamic = (tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in free),)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = request.options.tf32
    with torch.no_grad():
        lowered = programs.trace_program(_autocast_module(program, dtype, device), example, dynamic)
        try:
            torch._inductor.aoti_compile_and_package(lowered, package_path=str(request.folder / FILE))
        except Exception as error:
            raise StepError(f"aotinductor could not compile the model: {str(error).strip()[:1000]}") from error
    settings = InductorSettings(compiled=True, threads=request.options.threads)
    return Built(FILE, f"torch {torch.__version__}", settings)


BUILDER = Builder(build=build)
