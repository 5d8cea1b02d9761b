"""The `.tflite` format: writing tensors and operators, and reading back what precision each layer has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from calibration.precisions import FP32, INT8
from optimizer.backends import Inspection
from optimizer.backends.description import Conversion, ConversionKind
from optimizer.runtime import Array

WEIGHT_SUFFIX = "/weight"
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
# A scale and a zero point.
QuantParams = tuple[float, int]
_CONVERSIONS: dict[str, ConversionKind] = {"QUANTIZE": "quantize", "DEQUANTIZE": "quantize", "TRANSPOSE": "reformat"}
# The first versions that take INT8 with a scale for each channel.
_INT8_VERSIONS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 9, "RESHAPE": 1}


@dataclass(frozen=True)
class LiteTensor:
    index: int
    # As ONNX has it, with -1 for a dynamic axis.
    shape: tuple[int, ...]
    # It is stored with its channels last, as LiteRT's image operators need.
    nhwc: bool = False
    grid: QuantParams | None = None


def _make_record(kind: str, **values: Any) -> Any:
    record = getattr(schema, f"{kind}T")()
    vars(record).update(values)
    return record


class FlatbufferWriter:
    def __init__(self) -> None:
        self._graph = _make_record("SubGraph", tensors=[], operators=[], name="main")
        self._buffers = [schema.BufferT()]
        self._codes: list[tuple[int, int]] = []
        self._converted: dict[tuple[LiteTensor, bool, QuantParams | None], LiteTensor] = {}

    def _add_tensor(
        self, name: str, shape: Sequence[int], dtype: str, scales: Any = None, zero: int = 0, axis: int = 0
    ) -> int:
        record = _make_record("Tensor", name=name, type=getattr(schema.TensorType, dtype.upper()), hasRank=True)
        record.shape, record.shapeSignature = [abs(size) for size in shape], list(shape)
        if scales is not None:
            scales = np.atleast_1d(scales).tolist()
            record.quantization = _make_record(
                "QuantizationParameters", scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        self._graph.tensors.append(record)
        return len(self._graph.tensors) - 1

    def tensor(
        self, name: str, shape: Sequence[int], nhwc: bool = False, grid: QuantParams | None = None
    ) -> LiteTensor:
        stored = [shape[axis] for axis in TO_NHWC] if nhwc else shape
        number = self._add_tensor(name, stored, "int8" if grid else "float32", *grid or ())
        return LiteTensor(number, tuple(shape), nhwc, grid)

    def constant(
        self, array: Any, name: str = "constant", scales: Array | None = None, axis: int = 0, zero: int = 0
    ) -> int:
        array = np.asarray(array, np.int32 if isinstance(array, list | tuple) else None, order="C")
        index = self._add_tensor(name, array.shape, array.dtype.name, scales, zero, axis)
        self._graph.tensors[index].buffer = len(self._buffers)
        self._buffers.append(_make_record("Buffer", data=np.frombuffer(array.tobytes(), np.uint8)))
        if array.dtype != np.float16:
            return index
        wide = self._add_tensor(name, array.shape, "float32")
        self.operator("DEQUANTIZE", [index], wide)
        return wide

    def operator(self, name: str, inputs: Sequence[int], output: int, options: str = "", **values: Any) -> None:
        integer = any(self._graph.tensors[index].type == schema.TensorType.INT8 for index in (*inputs, output))
        code = (getattr(schema.BuiltinOperator, name), _INT8_VERSIONS.get(name, 2) if integer else 1)
        if code not in self._codes:
            self._codes.append(code)
        record = _make_record("Operator", opcodeIndex=self._codes.index(code), inputs=list(inputs), outputs=[output])
        if options:
            record.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            record.builtinOptions = _make_record(f"{options}Options", **values)
        self._graph.operators.append(record)

    def convert(self, source: LiteTensor, nhwc: bool, grid: QuantParams | None) -> LiteTensor:
        """Return `source` in this layout and on this grid, converted once however often it is asked for."""
        if (source.nhwc, source.grid) == (nhwc, grid):
            return source
        if (source, nhwc, grid) not in self._converted:
            if source.nhwc != nhwc:
                moved = self.tensor("transposed", source.shape, nhwc, source.grid)
                self.operator("TRANSPOSE", [source.index, self.constant(TO_NHWC if nhwc else TO_NCHW)], moved.index)
                result = self.convert(moved, nhwc, grid)
            else:
                result = self.tensor("converted", source.shape, nhwc, grid)
                self.operator("QUANTIZE" if grid else "DEQUANTIZE", [source.index], result.index)
            self._converted[source, nhwc, grid] = result
        return self._converted[source, nhwc, grid]

    def finish(self, inputs: Mapping[str, LiteTensor], outputs: Mapping[str, LiteTensor]) -> bytes:
        maps = []
        for ports in (inputs, outputs):
            maps.append([_make_record("TensorMap", name=name, tensorIndex=port.index) for name, port in ports.items()])
            for name, port in ports.items():
                self._graph.tensors[port.index].name = name
        self._graph.inputs, self._graph.outputs = ([port.index for port in p.values()] for p in (inputs, outputs))
        codes = [
            _make_record("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), version=version)
            for code, version in self._codes
        ]
        signature = _make_record("SignatureDef", inputs=maps[0], outputs=maps[1], signatureKey="serving_default")
        model = _make_record("Model", version=3, operatorCodes=codes, subgraphs=[self._graph], buffers=self._buffers)
        model.signatureDefs = [signature]
        builder = flatbuffers.Builder(1024 + sum(len(b.data) for b in self._buffers if b.data is not None))
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def inspect(content: bytes) -> Inspection:
    """Return each node's precision. Weights are named after their node, and are INT8 only where its kernel is."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    graph = model.subgraphs[0]
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    precisions = {}
    conversions = []
    for operator in graph.operators:
        kind = names[model.operatorCodes[operator.opcodeIndex].builtinCode]
        first, *others = (graph.tensors[index] for index in operator.inputs)
        if kind in _CONVERSIONS and not first.buffer:
            conversions.append(Conversion(name=f"{kind} of {first.name.decode()}", kind=_CONVERSIONS[kind]))
        for weight in (tensor for tensor in others if tensor.name.decode().endswith(WEIGHT_SUFFIX)):
            built = INT8.name if weight.type == schema.TensorType.INT8 else FP32.name
            precisions[weight.name.decode().removesuffix(WEIGHT_SUFFIX)] = built
    half = any(tensor.type == schema.TensorType.FLOAT16 for tensor in graph.tensors)
    return Inspection(precisions, conversions, emulates_half=half)
