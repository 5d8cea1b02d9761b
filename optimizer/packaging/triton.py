"""A model's entry in a Triton Inference Server repository."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from optimizer.backends import TritonSettings, builder_of
from optimizer.backends.engine import BuiltEngine
from optimizer.backends.layers import opt_shapes
from optimizer.core.options import Options
from optimizer.core.system.targets import Target
from optimizer.core.tensors import feeds
from optimizer.runtime import InputError, Tensor, generation
from optimizer.runtime.triton_layout import ITEM, RESULT, config_type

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
    raw: bool | None = None
    """Triton: add the model `NAME-raw`, which takes an image, a sound or a text and gives what `predict` does. The
    default is to do so if the recipe names its `task` and validates on such items."""


class _Enum(str):
    """An enumeration's value, which is not quoted."""


def _format_scalar(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, _Enum) or not isinstance(value, str):
        return str(value)
    plain = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in value.encode())
    return f'"{"".join(plain)}"'


def _pbtxt_lines(message: Message, indent: str = "") -> Iterator[str]:
    for field, value in message.items():
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            if value:
                yield f"{indent}{field}: [{', '.join(map(_format_scalar, value))}]"
        elif isinstance(value, list | dict):
            for item in value if isinstance(value, list) else [value]:
                yield from (f"{indent}{field} {{", *_pbtxt_lines(item, f"{indent}  "), f"{indent}}}")
        elif value is not None:
            yield f"{indent}{field}: {_format_scalar(value)}"


def _map_entries(values: Mapping[str, Any]) -> list[Message]:
    return [{"key": key, "value": value} for key, value in values.items()]


def _data_type(tensor: Tensor, settings: TritonSettings) -> _Enum:
    return _Enum(config_type(settings.types.get(tensor.dtype, tensor.dtype)))


def check(target: Target, options: TritonOptions) -> None:
    if options.max_batch_size and not target.definition.triton_batches:
        raise InputError(
            f"Triton's backend for {target.backend} refuses every batch but one of exactly `max_batch_size`. "
            "Remove that option, and each request may then hold a batch of any size."
        )


def batch_limit(engine: BuiltEngine, options: TritonOptions) -> int:
    """Return `max_batch_size`. Triton may send any batch from 1 up, so the profiles must leave no gap below it."""
    check(engine.target, options)
    if not engine.definition.triton_batches:
        return 0
    first = engine.inputs[0].name
    reach = 0
    if engine.description.batched:
        for span in sorted((p[first] for p in engine.profiles if first in p), key=lambda span: span["min"][0]):
            if span["min"][0] <= reach + 1:
                reach = max(reach, span["max"][0])
    unbounded = engine.description.batched and not engine.profiles
    if options.max_batch_size is None:
        return _UNBOUNDED_BATCH if unbounded else reach
    if options.max_batch_size > reach and not unbounded:
        why = f"is validated for batches of 1 to {reach}" if reach else "has no batch axis that can vary from 1"
        raise InputError(
            f"`max_batch_size` is {options.max_batch_size}, and the engine {why}. Lower it, or widen a profile."
        )
    return options.max_batch_size


def _io_config(tensor: Tensor, engine: BuiltEngine, settings: TritonSettings, *, batching: bool) -> Message:
    if tensor.shape is None:
        raise InputError(f"Triton needs the rank of `{tensor.name}`, which the model does not state.")
    shape = tensor.shape[1:] if batching else tensor.shape
    dims = [size if isinstance(size, int) else -1 for size in shape]
    port: Message = {"name": tensor.name, "data_type": _data_type(tensor, settings), "dims": dims or [1]}
    if not dims and batching:
        port["reshape"] = {}
    elif not dims and not settings.has_scalars:
        raise InputError(
            f"`{tensor.name}` is a scalar, which Triton's {settings.backend} backend cannot be configured for. "
            "Export it with the shape [1], or use an onnxruntime target."
        )
    if settings.has_profiles and any(profile.get(tensor.name, {}).get("values") for profile in engine.profiles):
        port["is_shape_tensor"] = True
    return port


def _warmup_config(engine: BuiltEngine, settings: TritonSettings, limit: int) -> Message:
    shapes = feeds.fill_shapes(engine.inputs, 1, 64) | opt_shapes(engine.profiles)
    inputs = {}
    for tensor in engine.inputs:
        dims = shapes[tensor.name][1:] if limit else shapes[tensor.name]
        inputs[tensor.name] = {"data_type": _data_type(tensor, settings), "dims": dims or [1], "zero_data": True}
    batch = min(shapes[engine.inputs[0].name][0], limit) if limit else 1
    return {"name": "typical", "batch_size": batch, "inputs": _map_entries(inputs)}


def _optimization_config(settings: TritonSettings) -> Message | None:
    texts = {name: {key: str(value) for key, value in own.items()} for name, own in settings.accelerators.items()}
    accelerators = [{"name": name, "parameters": _map_entries(parameters)} for name, parameters in texts.items()]
    return {"execution_accelerators": {"gpu_execution_accelerator": accelerators}} if accelerators else None


def configure(engine: BuiltEngine, name: str, options: TritonOptions) -> tuple[str, list[str]]:
    """Return `config.pbtxt`, and warnings. The engine must be one that Triton can load."""
    translate = builder_of(engine.definition).triton
    assert translate is not None
    settings = translate(engine)
    limit = batch_limit(engine, options)
    group: Message = {"count": options.instances, "kind": _Enum("KIND_GPU" if engine.definition.gpu else "KIND_CPU")}
    if engine.target.device is not None:
        group["gpus"] = [engine.target.device]
    if settings.has_profiles and len(engine.profiles) > 1:
        group["profile"] = list(map(str, range(len(engine.profiles))))
    # Zeros are no size for a shape, nor a value for most other scalars.
    warm = options.warmup and not any(span.get("values") for profile in engine.profiles for span in profile.values())
    warm = warm and not generation.cache_inputs(engine.inputs)
    warnings = list(settings.warnings)
    # One range over a batch would let a stranger's request change a result.
    joins = limit and not engine.dynamic_int8
    if not joins and "queue_delay_us" in options.model_fields_set:
        warnings.append("Triton cannot join this engine's requests into batches, so none waits for `queue_delay_us`")
    message = {
        "name": name,
        "backend": settings.backend,
        "max_batch_size": limit,
        "input": [_io_config(tensor, engine, settings, batching=limit > 0) for tensor in engine.inputs],
        "output": [_io_config(tensor, engine, settings, batching=limit > 0) for tensor in engine.description.outputs],
        "dynamic_batching": {"max_queue_delay_microseconds": options.queue_delay_us} if joins else None,
        "instance_group": [group],
        "model_warmup": _warmup_config(engine, settings, limit) if warm else None,
        "optimization": _optimization_config(settings),
        "parameters": _map_entries({key: {"string_value": str(value)} for key, value in settings.parameters.items()}),
    }
    return "\n".join([f"# Validated with {engine.description.runtime}.", *_pbtxt_lines(message), ""]), warnings


def configure_raw(name: str, options: TritonOptions) -> str:
    """Return `config.pbtxt` for the model that takes one item, or a pair of texts, and gives its result as JSON."""
    message = {
        "name": name,
        "backend": "python",
        "max_batch_size": _UNBOUNDED_BATCH,
        "input": [{"name": ITEM, "data_type": _Enum("TYPE_STRING"), "dims": [-1]}],
        "output": [{"name": RESULT, "data_type": _Enum("TYPE_STRING"), "dims": [1]}],
        "dynamic_batching": {"max_queue_delay_microseconds": options.queue_delay_us},
        "instance_group": [{"count": options.instances, "kind": _Enum("KIND_CPU")}],
    }
    return "\n".join([*_pbtxt_lines(message), ""])
