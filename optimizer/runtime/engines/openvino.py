"""Runs OpenVINO's IR on the CPU."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import field
from functools import lru_cache, partial
from typing import Any

import openvino as ov

from optimizer.runtime import Feed, InputError
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.settings import Settings

# This INT8 kernel for AMX corrupts memory in a model with any dynamic axis (openvinotoolkit/openvino#37577).
_STATIC_ONLY = re.compile("jit_avx512_amx.*_[iu]8", re.IGNORECASE)
# These are wrong, in such a model, for a convolution that writes a single point.
_WRONG_AT_A_POINT = re.compile(".*avx512.*_[iu]8", re.IGNORECASE)
_SHAPES_KEPT = 16

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class OpenVinoSettings(Settings):
    # The properties that it is compiled with.
    config: dict[str, str] = field(default_factory=dict)
    # For each compute node, the names that its layer may go by.
    names: dict[str, list[str]] = field(default_factory=dict)


def _shapes_of(feed: Feed) -> Shapes:
    return tuple((name, feed[name].shape) for name in sorted(feed))


def _reshaped(model: Any, shapes: Shapes) -> Any:
    model = model.clone()
    model.reshape({name: list(shape) for name, shape in shapes})
    return model


def compile_model(model: Any, config: Mapping[str, str], shapes: Shapes = ()) -> Any:
    """Compile an `ov.Model`, at fixed `shapes` if there are any."""
    try:
        return ov.Core().compile_model(_reshaped(model, shapes) if shapes else model, "CPU", config)
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot compile the model for this CPU: {' '.join(str(error).split())}") from error


def read_model(engine: Engine) -> Any:
    """Return the `ov.Model`, with its weights in memory and not mapped from their file."""
    try:
        return ov.Core().read_model(engine.path, config={"ENABLE_MMAP": False})
    except RuntimeError as error:
        raise InputError(f"OpenVINO cannot read the model: {' '.join(str(error).split())}") from error


def _convolution_shapes(model: Any) -> dict[str, Any]:
    convs = (node for node in model.get_ops() if node.get_type_name() in ("Convolution", "GroupConvolution"))
    return {node.friendly_name: node.get_output_partial_shape(0) for node in convs}


def _shrinks_to_a_point(model: Any) -> Callable[[Shapes], bool] | None:
    """Return a test of whether inputs make a convolution with dynamic sides write one point, if there is one.

    `build` has mended the convolutions that always do. Inferring shapes is slow, and larger inputs need no second look.
    """
    free = [name for name, shape in _convolution_shapes(model).items() if shape[2:].is_dynamic]
    large_enough: list[list[int]] = []

    @lru_cache
    def test(shapes: Shapes) -> bool:
        sizes = [size for _, shape in shapes for size in shape]
        if any(all(map(operator.ge, sizes, known)) for known in large_enough):
            return False
        written = _convolution_shapes(_reshaped(model, shapes))
        if any(all(size == 1 for size in (written[name][0], *written[name][2:])) for name in free):
            return True
        large_enough.append(sizes)
        return False

    return test if free else None


def compiler_for(engine: Engine, model: Any = None, **more: str) -> Callable[[Feed], Any]:
    """Return a function from inputs to the compiled model that runs them: one for all, where that is safe."""
    model, config = read_model(engine) if model is None else model, engine.read_settings(OpenVinoSettings).config | more
    compiled = compile_model(model, config)
    layers = compiled.get_runtime_model().get_ordered_ops()
    kernels = [layer.get_rt_info()["primitiveType"].astype(str) for layer in layers]
    if not any(port.partial_shape.is_dynamic for port in compiled.inputs):
        return lambda feed: compiled
    for_shapes = lru_cache(_SHAPES_KEPT)(partial(compile_model, model, config))
    if any(map(_STATIC_ONLY.match, kernels)):
        return lambda feed: for_shapes(_shapes_of(feed))
    if any(map(_WRONG_AT_A_POINT.match, kernels)) and (shrinks := _shrinks_to_a_point(model)):
        return lambda feed: for_shapes(shapes) if shrinks(shapes := _shapes_of(feed)) else compiled
    return lambda feed: compiled


class OpenVinoRunner(Runner):
    input_errors = (RuntimeError,)

    def __init__(self, engine: Engine, compiler: Callable[[Feed], Any] | None = None) -> None:
        self._engine = engine
        self._model = None if compiler else read_model(engine)
        self._compiler: Any = compiler or compiler_for(engine, self._model)
        self._compiled: Any = None
        self._request: Any = None
        self._outputs = [tensor.name for tensor in engine.outputs]

    def run(self, feed: Feed) -> Feed:
        if (compiled := self._compiler(feed)) is not self._compiled:
            self._compiled, self._request = compiled, compiled.create_infer_request()
        return dict(zip(self._outputs, self._request.infer(feed).to_tuple(), strict=True))

    def fork(self) -> Runner:
        return OpenVinoRunner(self._engine, self._compiler)

    def for_streams(self, streams: int) -> Runner | None:
        if self._engine.read_settings(OpenVinoSettings).config.get("INFERENCE_NUM_THREADS"):
            return None
        divided = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(streams)}
        return OpenVinoRunner(self._engine, compiler_for(self._engine, self._model, **divided))

    def close(self) -> None:
        self._request = self._compiled = self._compiler = self._model = None
