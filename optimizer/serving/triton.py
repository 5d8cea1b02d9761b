"""A model's entry in a Triton Inference Server repository."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from optimizer.backends import Engine
from optimizer.errors import InputError
from optimizer.options import Options
from optimizer.tensors import feeds, signature

# By an engine's main file, which has the name that each backend looks for.
_BACKENDS = {
    "model.onnx": "onnxruntime",
    "model.plan": "tensorrt",
    "model.xml": "openvino",
    "model.tflite": "armnn_tflite",
}
_UNBOUNDED_BATCH = 8
Message = dict[str, Any]


class TritonOptions(Options):
    name: Annotated[str, Field(pattern=r"^\w[\w .+-]*$")] | None = None
    """Triton: the model's name. The default is the recipe's."""
    max_batch_size: NonNegativeInt | None = None
    """Triton: the default is the largest batch that the profiles allow. 0 turns batching off."""
    queue_delay_us: NonNegativeInt = 100
    """Triton: how long a request may wait for others to join its batch."""
    instances: PositiveInt = 1
    """Triton: copies of the model that serve side by side."""
    warmup: bool = True
    """Triton: run the typical shape once before serving."""


class _Word(str):
    """An enumeration's value, which is not quoted."""


def _scalar(value: Any) -> str:
    if isinstance(value, bool | _Word) or not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else str(value)
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in value.encode())
    return f'"{"".join(plain)}"'


def _lines(message: Message, indent: str = "") -> Iterator[str]:
    for field, value in message.items():
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            yield from [f"{indent}{field}: [{', '.join(map(_scalar, value))}]"] * bool(value)
        elif isinstance(value, list | dict):
            for item in value if isinstance(value, list) else [value]:
                yield from (f"{indent}{field} {{", *_lines(item, f"{indent}  "), f"{indent}}}")
        elif value is not None:
            yield f"{indent}{field}: {_scalar(value)}"


def _entries(values: Mapping[str, Any]) -> list[Message]:
    return [{"key": key, "value": value} for key, value in values.items()]


def _type(tensor: signature.Tensor, engine: Engine) -> _Word:
    dtype = "int32" if tensor.dtype == "int64" and engine.settings.get("int64") is False else tensor.dtype
    return _Word(f"TYPE_{dtype.upper().replace('FLOAT', 'FP')}")


def _batch_limit(engine: Engine, options: TritonOptions) -> int:
    """Triton may send any batch from 1 up, so the profiles must leave no gap below the limit."""
    first, reach = engine.inputs[0].name, 0
    if engine.meta["batched"]:
        for span in sorted((p[first] for p in engine.profiles if first in p), key=lambda span: span["min"][0]):
            reach = max(reach, span["max"][0]) if span["min"][0] <= reach + 1 else reach
    unbounded = engine.meta["batched"] and not engine.profiles
    if options.max_batch_size is None:
        return _UNBOUNDED_BATCH if unbounded else reach
    if options.max_batch_size > reach and not unbounded:
        why = f"is validated for batches of 1 to {reach}" if reach else "has no batch axis that can vary from 1"
        raise InputError(
            f"`max_batch_size` is {options.max_batch_size}, and the engine {why}. Lower it, or widen a profile."
        )
    return options.max_batch_size


def _port(tensor: signature.Tensor, engine: Engine, batching: bool) -> Message:
    if tensor.shape is None:
        raise InputError(f"Triton needs the rank of `{tensor.name}`, which the model does not state.")
    dims = [size if isinstance(size, int) else -1 for size in tensor.shape[batching:]]
    shaped = engine.target.backend == "tensorrt" and any(p.get(tensor.name, {}).get("values") for p in engine.profiles)
    port = {"name": tensor.name, "data_type": _type(tensor, engine), "dims": dims or [1]}
    return port | ({} if dims else {"reshape": {}}) | ({"is_shape_tensor": True} if shaped else {})


def _warmup(engine: Engine, limit: int) -> Message:
    typical = {name: span["opt"] for p in engine.profiles[:1] for name, span in p.items()}
    shapes = feeds.filled(engine.inputs, 1, 64) | typical
    inputs = {
        t.name: {"data_type": _type(t, engine), "dims": shapes[t.name][bool(limit) :] or [1], "zero_data": True}
        for t in engine.inputs
    }
    batch = min(shapes[engine.inputs[0].name][0], limit) if limit else 1
    return {"name": "typical", "batch_size": batch, "inputs": _entries(inputs)}


def _settings(engine: Engine) -> tuple[Message, list[str]]:
    """The run settings in Triton's words, and those that it has no words for."""
    settings, backend = engine.settings, engine.target.backend
    parameters, lost, message = dict[str, Any](), list[str](), Message()
    if backend == "onnxruntime-cpu" and settings["threads"]:
        parameters["intra_op_thread_count"] = settings["threads"]
    elif backend == "onnxruntime-cuda":
        provider = {"name": "cuda", "parameters": _entries({k: str(v) for k, v in settings["provider"].items()})}
        message["optimization"] = {"execution_accelerators": {"gpu_execution_accelerator": [provider]}}
    elif backend == "openvino":
        parameters = {k: v for k, v in settings["config"].items() if k in ("PERFORMANCE_HINT", "INFERENCE_NUM_THREADS")}
        lost.append("Triton cannot hold OpenVINO to FP32, so a CPU that has BF16 may compute float layers in that")
    elif backend == "litert":
        parameters = {"tflite_num_threads": settings["threads"]} if settings["threads"] else {}
        lost.append("Triton ships no LiteRT backend. This is for Arm's `armnn_tflite`")
    if settings.get("graphs") or settings.get("capture"):
        lost.append("the engine was timed with CUDA graphs, which this configuration leaves off, so it may be slower")
    lost += [f"start Triton with the plugin {name} in LD_PRELOAD" for name in settings.get("plugins", ())]
    lost += ["start Triton with --backend-config=tensorrt,version-compatible=true"] * settings.get(
        "version_compatible", 0
    )
    return message | {"parameters": _entries({k: {"string_value": str(v)} for k, v in parameters.items()})}, lost


def configure(engine: Engine, name: str, options: TritonOptions) -> tuple[str, list[str]]:
    """`config.pbtxt`, and what its user should know."""
    limit, (settings, warnings) = _batch_limit(engine, options), _settings(engine)
    group: Message = {
        "count": options.instances,
        "kind": _Word("KIND_GPU" if engine.target.runtime.gpu else "KIND_CPU"),
    }
    group["gpus"] = [] if engine.target.device is None else [engine.target.device]
    if engine.target.backend == "tensorrt" and len(engine.profiles) > 1:
        group["profile"] = list(map(str, range(len(engine.profiles))))
    # Zeros are no size for a shape, nor a value for most other scalars.
    warm = options.warmup and not any(span.get("values") for profile in engine.profiles for span in profile.values())
    if limit and engine.meta["dynamic_int8"]:
        warnings.append("dynamic INT8 makes a result depend slightly on the requests that share its batch")
    message = {
        "name": name,
        "backend": _BACKENDS[engine.meta["file"]],
        "max_batch_size": limit,
        "input": [_port(tensor, engine, bool(limit)) for tensor in engine.inputs],
        "output": [_port(tensor, engine, bool(limit)) for tensor in signature.from_json(engine.meta["outputs"])],
        "dynamic_batching": {"max_queue_delay_microseconds": options.queue_delay_us} if limit else None,
        "instance_group": [group],
        "model_warmup": _warmup(engine, limit) if warm else None,
    }
    return "\n".join(_lines(message | settings)) + "\n", warnings
