"""`.pt2` programs, and the conversion that every kind of PyTorch module shares, through `torch.onnx.export`."""

import inspect
import sys
from ast import literal_eval
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common

from calibration.graphs.graph import Editor, name_of
from optimizer.core.tensors import feeds
from optimizer.frameworks import Exported, ExportOptions, ExportRequest, InputSpec, SourceRunner, programs, tracing
from optimizer.runtime import Array, Feed, InputError, Tensor, suggest

Axes = Mapping[str, Mapping[int, str]]


def tolerate_torchvision() -> None:
    """Make torchvision importable beside a torch of another build, where two operators that exports never use fail."""
    try:
        import torchvision  # noqa: F401
    except ImportError:
        pass
    except RuntimeError:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
        for module in [module for module in sys.modules if module.partition(".")[0] == "torchvision"]:
            del sys.modules[module]


def example_from_specs(specs: Mapping[str, InputSpec]) -> tuple[dict[str, Any], Axes]:
    """Return seeded example tensors for `specs`, and the dynamic axes of each."""
    tensors = [Tensor(name, spec.dtype, spec.shape) for name, spec in specs.items()]
    shapes = feeds.fill_shapes(tensors, 2, 64) | {name: spec.example for name, spec in specs.items() if spec.example}
    feed = feeds.random_feed(tensors, shapes, np.random.default_rng(0))
    example = {name: torch.from_numpy(array) for name, array in feed.items()}
    axes = {name: {i: d for i, d in enumerate(spec.shape) if isinstance(d, str)} for name, spec in specs.items()}
    return example, axes


def implied_example(parameters: Sequence[str], request: ExportRequest) -> tuple[dict[str, Any], Axes]:
    """Return an example and its axes from the options or the data, for a `forward` with these `parameters`."""
    if request.options.inputs:
        return example_from_specs(request.options.inputs)
    if not (from_data := {tensor.name: tensor for tensor in request.data_inputs}):
        returning = f"Return `model, example_inputs` from `{request.source.name}`, or write"
        raise InputError(
            f"the model's input shapes are not known. {returning if request.source.is_code else 'Write'} "
            "`export: {inputs: {x: {shape: [batch, 3, 224, 224]}}}`."
        )
    names = [name for name in parameters if name in from_data] or list(from_data)[: len(parameters) or None]
    specs = {name or (parameters or ["input"])[0]: from_data[name] for name in names}
    return example_from_specs({name: InputSpec(shape=t.shape or (), dtype=t.dtype) for name, t in specs.items()})


def widen(value: Any) -> Any:
    """Return a module or a tensor with bfloat16 as FP32, which holds all its values. NumPy has no bfloat16."""
    tensors = [value] if isinstance(value, torch.Tensor) else [*value.parameters(), *value.buffers()]
    return value.float() if any(tensor.dtype == torch.bfloat16 for tensor in tensors) else value


def _is_by_sample(result: Any) -> bool:
    """Whether it is a dict for each sample, as torchvision's detectors give."""
    return isinstance(result, list) and all(isinstance(each, Mapping) for each in result)


def _flatten_outputs(result: Any) -> dict[str, Any]:
    """Return a module's output tensors in the exporter's order, by key where they have one."""
    result = result[0] if _is_by_sample(result) and len(result) == 1 else result
    leaves = programs.tensor_leaves(result)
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


def _optimize(program: Any) -> ir.Model:
    """Run the exporter's optimiser. It tries every rule on every node, so repeated and unused nodes go first."""
    model: ir.Model = program.model  # Every pass here works in place.
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    # Only scalars and shapes: a normalisation is not folded into weights that are shared.
    common.DeduplicateInitializersPass(size_limit=5)(model)
    common.CommonSubexpressionEliminationPass()(model)
    program.optimize()
    return model


def _to_onnx(module: Any, arguments: tuple[Any, ...], **options: Any) -> ir.Model:
    try:
        model = _optimize(torch.onnx.export(module, arguments, dynamo=True, verbose=False, optimize=False, **options))
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        hint = "If the model needs a fixed shape, say which axes may vary with `export: {dynamic_axes: ...}`. "
        hint = f"{hint if options.get('dynamic_shapes') else ''}The target `aotinductor` needs no ONNX."
        raise InputError(f"PyTorch cannot export the model: {cause}\n  {hint}") from error
    _name_nodes(model)
    return model


def runner(module: Callable[..., Any], inputs: Sequence[str]) -> SourceRunner:
    """Return a runner that calls `module` with these inputs as its positional arguments."""

    def run(feed: Feed) -> list[Array]:
        with torch.no_grad():
            outputs = _flatten_outputs(module(*(torch.tensor(feed[name]) for name in inputs)))
        return [widen(tensor).detach().numpy().copy() for tensor in outputs.values()]

    return run


def _with_outputs(model: ir.Model, source: SourceRunner, examples: Iterable[Feed]) -> Exported:
    """Return `model` with each of the `examples`, and the source's outputs for it under the ONNX model's names."""
    names = [name_of(value) for value in model.graph.outputs]
    checks = [(feed, dict(zip(names, source(feed), strict=True))) for feed in examples]
    return Exported(model, checks, notes={"framework": f"torch {torch.__version__}"})


def _grow_axes(feed: Feed, axes: Axes, labels: Collection[str]) -> Feed:
    """Return `feed` with each axis that has one of these names longer by 1."""
    shapes = {n: [size + (axes.get(n, {}).get(i) in labels) for i, size in enumerate(a.shape)] for n, a in feed.items()}
    return {name: feeds.stretch(array, shapes[name]) for name, array in feed.items()}


@dataclass(frozen=True)
class PreparedModule:
    """A module that has run on its example, with all that the exporter is told of it."""

    module: Any
    # The positional arguments, under the names that the inputs will have.
    feed: Feed
    axes: Axes
    outputs: list[str]
    # It gives a dict for each sample.
    by_sample: bool = False

    @property
    def arguments(self) -> tuple[Any, ...]:
        return tuple(map(torch.tensor, self.feed.values()))

    def dynamic_shapes(self, dimension: Callable[[str], Any] = str) -> tuple[Any, ...] | None:
        """Return the axes as `torch.export` takes them, with `dimension` saying what stands for each name."""
        axes = [self.axes.get(name, {}) for name in self.feed]
        if not any(axes):
            return None
        dynamic = tuple({axis: dimension(label) for axis, label in dims.items()} or None for dims in axes)
        packed = any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(self.module.forward).parameters.values())
        return (dynamic,) if packed else dynamic


def prepare(module: Any, example: Mapping[str, Any], axes: Axes, options: ExportOptions) -> PreparedModule:
    """Check the options against `module`, and that it takes `example`, which holds its positional arguments."""
    axes = axes if options.dynamic_axes is None else options.dynamic_axes
    for name, dims in axes.items():
        if name not in example:
            raise InputError(f"dynamic_axes: the model has no input `{name}`. {suggest(name, example)}")
        if any(not 0 <= axis < example[name].ndim for axis in dims):
            raise InputError(f"dynamic_axes: `{name}` has axes 0 to {example[name].ndim - 1}.")
    feed = {name: widen(tensor).detach().cpu().numpy() for name, tensor in example.items()}
    # The tracer takes an axis of size 1 to be fixed.
    single = {label for n, dims in axes.items() for i, label in dims.items() if feed[n].shape[i] == 1}
    feed = _grow_axes(feed, axes, single)
    module = module.eval().cpu()
    try:
        with torch.no_grad():
            result = module(*map(torch.tensor, feed.values()))
    except Exception as error:
        way_out = "Describe its inputs with `export: {inputs: ...}`"
        raise InputError(f"the model fails on {feeds.format_shapes(feed)}: {error}\n  {way_out}.") from error
    if by_sample := _is_by_sample(result):
        # Its outputs have no batch axis. It resizes an image itself, so it takes any.
        feed, result = {name: array[:1] for name, array in feed.items()}, result[:1]
        sides = {name: {2: "height", 3: "width"} for name, array in feed.items() if array.ndim == 4}
        axes = sides if options.dynamic_axes is None and not options.inputs else axes
        axes = {name: {axis: label for axis, label in dims.items() if axis} for name, dims in axes.items()}
    outputs = list(_flatten_outputs(result))
    if options.outputs and len(options.outputs) != len(outputs):
        raise InputError(f"`outputs` has {len(options.outputs)} names, and the model has {len(outputs)} outputs.")
    return PreparedModule(module, feed, axes, list(options.outputs or outputs), by_sample)


def _try_onnx(request: ExportRequest, write: Callable[[], ir.Model]) -> ir.Model | str:
    """Return the graph from `write`, or the reason that there is none, if some target can do without."""
    if not request.needs_onnx:
        return "no target of the recipe reads ONNX"
    try:
        return write()
    except InputError as error:
        if not request.needs_program:
            raise
        return str(error).split("\n")[0]


def trace_to_onnx(prepared: PreparedModule, opset: int) -> ir.Model:
    """Convert it with PyTorch's older exporter."""
    return tracing.to_onnx(prepared.module, prepared.feed, prepared.axes, prepared.outputs, opset)


def _module_to_onnx(prepared: PreparedModule, opset: int) -> ir.Model:
    """Try the newer exporter, and then the older. What either gives is checked against the module."""
    if prepared.by_sample:
        return trace_to_onnx(prepared, opset)
    names = {"input_names": list(prepared.feed), "output_names": prepared.outputs, "opset_version": opset}
    try:
        return _to_onnx(prepared.module, prepared.arguments, dynamic_shapes=prepared.dynamic_shapes(), **names)
    except InputError as error:
        try:
            return trace_to_onnx(prepared, opset)
        except InputError as older:
            print(f"The older exporter fails too: {older}")
            raise error from None


def convert(prepared: PreparedModule, request: ExportRequest) -> Exported:
    inputs, outputs = list(prepared.feed), prepared.outputs
    model = _try_onnx(request, lambda: _module_to_onnx(prepared, request.options.opset))
    program, opaque = None, None
    if request.needs_program:
        dynamic = prepared.dynamic_shapes(lambda _: torch.export.Dim.AUTO)
        program = programs.trace_program(prepared.module, prepared.arguments, dynamic)
    if isinstance(model, str):
        opaque = model
        model = programs.placeholder_model(program, inputs, outputs, prepared.axes)
    return replace(with_checks(model, prepared), program=program, opaque=opaque)


def with_checks(model: ir.Model, prepared: PreparedModule) -> Exported:
    """Return `model` with checks on the example and on a second shape, to show that no size became a constant."""
    feed, axes = prepared.feed, prepared.axes
    free = {d.value for value in model.graph.inputs for d in value.shape or () if not isinstance(d, int)}
    grown = {label for label in free & {"batch", "sequence", *(d.get(0) for d in axes.values())} if label}
    # A mask of the cache and the new tokens grows with those.
    other = _grow_axes(feed, axes, grown | {"total"} if "past" in free else grown)
    return _with_outputs(model, runner(prepared.module, list(feed)), [feed, other])


def _read_program(request: ExportRequest) -> Any:
    tolerate_torchvision()
    try:
        program = torch.export.load(request.source.path)
    except Exception as error:
        raise InputError(f"{request.source.path} is not a program from `torch.export.save` ({error}).") from error
    if any(tensor.dtype == torch.bfloat16 for side in programs.io_tensors(program) for tensor in side):
        raise InputError(f"{request.source.path} was traced in bfloat16. Export `model.float()` in its place.")
    return program


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    return runner(programs.as_function(_read_program(request)), inputs)


def export(request: ExportRequest) -> Exported:
    program, opaque = _read_program(request), None
    outputs = len(program.graph_signature.user_outputs)
    names = request.options.outputs or (["output"] if outputs == 1 else [f"output_{i}" for i in range(outputs)])
    opset = request.options.opset
    model = _try_onnx(request, lambda: _to_onnx(program, (), output_names=list(names), opset_version=opset))
    if isinstance(model, str):
        inputs = [name for name in program.graph_signature.user_inputs if isinstance(name, str)]
        opaque = model
        model = programs.placeholder_model(program, inputs, names, {})
    tensors = programs.tensor_leaves(program.example_inputs)
    feed = {name_of(value): tensor.detach().numpy() for value, tensor in zip(model.graph.inputs, tensors, strict=True)}
    exported = _with_outputs(model, runner(programs.as_function(program), list(feed)), [feed])
    return replace(exported, program=program if request.needs_program else None, opaque=opaque)
