"""TensorFlow SavedModels and Keras files, through tf2onnx."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from calibration.graphs import graph
from optimizer.core.storage import onnx_files
from optimizer.core.tensors import feeds
from optimizer.frameworks import Exported, ExportRequest, SourceRunner
from optimizer.frameworks.onnx_file import input_tensors, name_dynamic_axes
from optimizer.runtime import Array, Feed, InputError

_NEWEST_OPSET = 18
_FunctionAndSpecs = tuple[Callable[..., dict[str, Any]], list[Any]]


def _load_saved_model(tf: Any, path: Path) -> _FunctionAndSpecs:
    loaded = tf.saved_model.load(str(path))
    if not loaded.signatures:
        raise ValueError("it has no signature. Save it with `signatures=`, or with `model.export`")
    name = "serving_default" if "serving_default" in loaded.signatures else next(iter(loaded.signatures))
    # TensorFlow lists them in another order in each process.
    specs = dict(sorted(loaded.signatures[name].structured_input_signature[1].items()))

    def call(*tensors: Any) -> dict[str, Any]:
        return dict(loaded.signatures[name](**dict(zip(specs, tensors, strict=True))))

    return call, [tf.TensorSpec(spec.shape, spec.dtype, key) for key, spec in specs.items()]


def _load_keras(tf: Any, path: Path) -> _FunctionAndSpecs:
    model = tf.keras.models.load_model(path, compile=False)

    def call(*tensors: Any) -> dict[str, Any]:
        given = tf.nest.pack_sequence_as(model.input, tensors) if len(tensors) > 1 else tensors[0]
        result = model(given, training=False)
        flat = tf.nest.flatten(result)
        names = getattr(model, "output_names", None) if len(flat) > 1 else ["output"]
        return result if isinstance(result, dict) else dict(zip(names or [], flat, strict=True))

    return call, [tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name) for tensor in model.inputs]


def _restore_names(model: ir.Model, inputs: list[str], outputs: list[str]) -> ir.Model:
    """Restore the signature's names, which tf2onnx alters, and name the inputs' dynamic axes. In place."""
    editor = graph.Editor(model)
    ports = [*model.graph.inputs, *model.graph.outputs]
    for value in ir.convenience.create_value_mapping(model.graph).values():
        if value.name in inputs + outputs and value not in ports:
            value.name = editor.fresh(graph.name_of(value))
    for value, name in zip(ports, inputs + outputs, strict=True):
        value.name = name
    name_dynamic_axes(model)
    return graph.infer_types(model)


def _load_model(path: Path) -> _FunctionAndSpecs:
    """Return the model as a function from its inputs in order to its outputs by name, and the inputs' specs."""
    os.environ.update(KERAS_BACKEND="tensorflow", CUDA_VISIBLE_DEVICES="")
    import tensorflow as tf

    onnx_files.refuse_pointer(path / "saved_model.pb" if path.is_dir() else path)
    try:
        return (_load_saved_model if path.is_dir() else _load_keras)(tf, path)
    except Exception as error:
        raise InputError(f"TensorFlow cannot load {path}: {str(error).strip()[:500]}") from error


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    assert request.source.path is not None
    call, specs = _load_model(request.source.path)
    import tensorflow as tf

    def run(feed: Feed) -> list[Array]:
        outputs = call(*(tf.constant(feed[spec.name]) for spec in specs))
        return [outputs[name].numpy() for name in sorted(outputs)]

    return run


def export(request: ExportRequest) -> Exported:
    if request.options.opset > _NEWEST_OPSET:
        raise InputError(f"tf2onnx writes no opset past {_NEWEST_OPSET}. Remove `export.opset`.")
    path = request.source.path
    assert path is not None
    call, specs = _load_model(path)
    import tensorflow as tf
    import tf2onnx

    function = tf.function(call, input_signature=specs)
    names = sorted(function.get_concrete_function().structured_outputs)
    try:
        proto, _ = tf2onnx.convert.from_function(function, specs, opset=request.options.opset)
    except Exception as error:
        raise InputError(f"tf2onnx cannot convert {path.name}: {str(error).strip()[:500]}") from error
    model = graph.normalize(ir.from_proto(proto))
    if odd := sorted({n.op_type for n in model.graph.all_nodes() if not n.domain and not onnx.defs.has(n.op_type)}):
        raise InputError(f"tf2onnx cannot convert these operators of {path.name}: {', '.join(odd)}. Replace them.")
    model = _restore_names(model, [spec.name for spec in specs], names)
    checks: list[tuple[Feed, Feed]] = []
    for feed in feeds.trial_feeds(input_tensors(model)):
        try:
            checks.append((feed, {name: value.numpy() for name, value in function(*feed.values()).items()}))
        except tf.errors.OpError:
            continue
        if len(checks) == 2:
            break
    if not checks:
        raise InputError(f"{path.name} runs on none of the inputs tried. Save it with fixed sizes but the batch.")
    notes = {"framework": f"tensorflow {tf.__version__}", "converter": f"tf2onnx {tf2onnx.__version__}"}
    return Exported(model, checks, notes=notes)
