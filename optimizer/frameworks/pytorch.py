"""PyTorch modules and `.pt2` programs, through `torch.onnx.export`."""

from __future__ import annotations

import inspect
import sys
from ast import literal_eval
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common

from calibration.graphs.graph import Editor
from optimizer.errors import InputError, suggest
from optimizer.frameworks import Exported, ExportOptions, InputSpec, Request
from optimizer.options import usercode
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Feed
from optimizer.tensors.signature import Tensor

Axes = Mapping[str, Mapping[int, str]]


def tolerate_torchvision() -> None:
    """Beside a torch of another build, importing torchvision fails on two operators that exporting never uses."""
    try:
        import torchvision  # noqa: F401
    except ImportError:
        pass
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        for module in [module for module in sys.modules if module.partition(".")[0] == "torchvision"]:
            del sys.modules[module]


def from_specs(specs: Mapping[str, InputSpec]) -> tuple[dict[str, Any], Axes]:
    """Seeded example tensors for `specs`, and the dynamic axes of each."""
    tensors = [Tensor(name, spec.dtype, spec.shape) for name, spec in specs.items()]
    shapes = feeds.filled(tensors, 2, 64) | {name: spec.example for name, spec in specs.items() if spec.example}
    example = {name: torch.from_numpy(a) for name, a in feeds.seeded(tensors, shapes, np.random.default_rng(0)).items()}
    return example, {
        name: {i: d for i, d in enumerate(spec.shape) if isinstance(d, str)} for name, spec in specs.items()
    }


def _flattened(result: Any) -> dict[str, Any]:
    """A module's output tensors in the exporter's order, by key where they have one."""
    leaves = [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if isinstance(result, Mapping) and all(isinstance(value, torch.Tensor) for value in result.values()):
        return dict(result)
    return {"output" if len(leaves) == 1 else f"output_{index}": leaf for index, leaf in enumerate(leaves)}


def _name_nodes(model: ir.Model) -> None:
    """Name nodes after their modules, in place, and drop the exporter's notes, which hold local paths."""
    editor = Editor(model)
    for node in model.graph.all_nodes():
        scopes = literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        if scope := scopes[-1].removeprefix("wrapped.") if scopes else "":
            node.name = editor.fresh(f"{scope}/{node.op_type}")
        for value in node.outputs:
            value.metadata_props.clear()
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    common.ClearMetadataAndDocStringPass()(model)
    model.graph.metadata_props.clear()


def _onnx(module: Any, arguments: tuple[Any, ...], **options: Any) -> ir.Model:
    try:
        model: ir.Model = torch.onnx.export(module, arguments, dynamo=True, verbose=False, **options).model
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        hint = "If the model needs a fixed shape, say which axes may vary with `export: {dynamic_axes: ...}`."
        raise InputError(f"PyTorch cannot export the model: {cause}\n  {hint}") from error
    _name_nodes(model)
    return model


def _checks(module: Any, model: ir.Model, examples: Iterable[Feed]) -> list[tuple[Feed, Feed]]:
    """Each of the `examples`, with the module's outputs for it under the ONNX model's names."""
    names = [value.name or "" for value in model.graph.outputs]
    checks = []
    for feed in examples:
        with torch.no_grad():
            outputs = _flattened(module(*map(torch.tensor, feed.values())))
        checks.append((feed, {name: t.numpy() for name, t in zip(names, outputs.values(), strict=True)}))
    return checks


def _resized(feed: Feed, axes: Axes, change: Mapping[str, int]) -> Feed:
    """`feed` with the named axes that are in `change` grown by so much."""
    grown = {
        n: [size + change.get(axes.get(n, {}).get(i, ""), 0) for i, size in enumerate(a.shape)] for n, a in feed.items()
    }
    return {name: feeds.stretch(array, grown[name]) for name, array in feed.items()}


def convert(module: Any, example: Mapping[str, Any], axes: Axes, options: ExportOptions) -> Exported:
    """`example` holds the module's positional arguments, under the names that the inputs will have."""
    axes = axes if options.dynamic_axes is None else options.dynamic_axes
    for name, dims in axes.items():
        if name not in example:
            raise InputError(f"dynamic_axes: the model has no input `{name}`. {suggest(name, example)}")
        if any(not 0 <= axis < example[name].ndim for axis in dims):
            raise InputError(f"dynamic_axes: `{name}` has axes 0 to {example[name].ndim - 1}.")
    feed = {name: tensor.detach().cpu().numpy() for name, tensor in example.items()}
    # The tracer takes an axis of size 1 to be fixed.
    feed = _resized(
        feed, axes, {label: 1 for n, dims in axes.items() for i, label in dims.items() if feed[n].shape[i] == 1}
    )
    arguments = tuple(map(torch.tensor, feed.values()))
    module = module.eval().cpu()
    try:
        with torch.no_grad():
            outputs = list(_flattened(module(*arguments)))
    except Exception as error:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
        raise InputError(
            f"the model fails on {shapes}: {error}\n  Describe its inputs with `export: {{inputs: ...}}`."
        ) from error
    if options.outputs and len(options.outputs) != len(outputs):
        raise InputError(f"`outputs` has {len(options.outputs)} names, and the model has {len(outputs)} outputs.")
    dynamic = tuple(dict(axes.get(name, {})) or None for name in feed)
    packed = any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(module.forward).parameters.values())
    model = _onnx(
        module,
        arguments,
        input_names=list(feed),
        output_names=list(options.outputs or outputs),
        dynamic_shapes=((dynamic,) if packed else dynamic) if any(dynamic) else None,
        opset_version=options.opset,
    )
    # A second shape shows that no size was traced in as a constant.
    free = {d.value for value in model.graph.inputs for d in value.shape or () if not isinstance(d, int)}
    other = _resized(
        feed, axes, {label: 1 for label in free & {"batch", "sequence", *(d.get(0) for d in axes.values())} if label}
    )
    return Exported(model, _checks(module, model, [feed, other]), notes={"framework": f"torch {torch.__version__}"})


def _example(module: Any, given: Any, request: Request) -> tuple[dict[str, Any], Axes]:
    """The module's inputs and their dynamic axes: from the options, else the example `given`, else the data."""
    if request.options.inputs:
        return from_specs(request.options.inputs)
    parameters = [
        p.name for p in inspect.signature(module.forward).parameters.values() if p.kind is not p.VAR_POSITIONAL
    ]
    from_data = {tensor.name: tensor for tensor in request.data_inputs}
    if given is None and not from_data:
        raise InputError(
            f"the model's input shapes are not known. Return `model, example_inputs` from `{request.source.name}`, "
            "or write `export: {inputs: {x: {shape: [batch, 3, 224, 224]}}}`."
        )
    if given is None:
        names = [name for name in parameters if name in from_data] or list(from_data)[: len(parameters) or None]
        specs = {name or (parameters or ["input"])[0]: from_data[name] for name in names}
        return from_specs({name: InputSpec(shape=t.shape or (), dtype=t.dtype) for name, t in specs.items()})
    if isinstance(given, Mapping):
        example = {
            name: given[name] for name in (parameters if set(given) <= set(parameters) else given) if name in given
        }
    else:
        tensors = list(given) if isinstance(given, tuple | list) else [given]
        names = [*parameters, *(f"input_{index}" for index in range(len(parameters), len(tensors)))][: len(tensors)]
        if not set(names) <= from_data.keys() and len(from_data) == len(tensors) and all(from_data):
            names = list(from_data)
        example = dict(zip(names, tensors, strict=True))
    example = {name: torch.as_tensor(tensor) for name, tensor in example.items()}
    return example, {name: {0: "batch"} for name, tensor in example.items() if tensor.ndim}


def _program(request: Request) -> Exported:
    try:
        program = torch.export.load(request.source.path)
    except Exception as error:
        raise InputError(f"{request.source.path} is not a program from `torch.export.save` ({error}).") from error
    outputs = len(program.graph_signature.user_outputs)
    names = request.options.outputs or (["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)])
    model = _onnx(program, (), output_names=list(names), opset_version=request.options.opset)
    arguments, keywords = program.example_inputs
    tensors = [
        leaf for leaf in torch.utils._pytree.tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)
    ]
    feed = {
        value.name or "": tensor.detach().numpy() for value, tensor in zip(model.graph.inputs, tensors, strict=True)
    }
    checks = _checks(lambda *_: program.module()(*arguments, **keywords), model, [feed])
    return Exported(model, checks, notes={"framework": f"torch {torch.__version__}"})


def export(request: Request) -> Exported:
    source = request.source
    assert source.path is not None
    tolerate_torchvision()
    if source.name is None:
        return _program(request)
    torch.manual_seed(0)
    with usercode.calling(source.path, source.name, request.folder, request.options.args) as result:
        module, given = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(module, torch.nn.Module):
        raise InputError(
            f"{source.path.name}:{source.name} must return a torch.nn.Module, or one with its example inputs."
        )
    return convert(module, *_example(module, given, request), request.options)
