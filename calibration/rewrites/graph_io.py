"""Adds nodes before a model's input and after its outputs, in FP32 whatever lies between them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, name_of

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
# The operators are written as this opset and all later ones take them.
OPSET = 13
Operand = ir.Value | float | Sequence[float] | np.ndarray[Any, Any]


class GraphIOEditor:
    """Edits a model in place. `graph.normalize` must follow."""

    def __init__(self, model: ir.Model, *, fixed_shapes: bool = False) -> None:
        self.model, self._editor = model, Editor(model)
        # No tensor's size may depend on the data: TensorRT-RTX, CUDA graphs and DeepStream all need that.
        self.fixed_shapes = fixed_shapes

    def add(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Add a node and return its output. Python's floats become FP32 constants, and its integers 64-bit ones."""
        inputs = [each if isinstance(each, ir.Value) else self.constant(each) for each in operands]
        return self._editor.add(op_type, inputs, f"fold/{op_type.lower()}", None, **attributes)

    def constant(self, values: Any) -> ir.Value:
        array = np.asarray(values)
        return self._editor.constant("fold/constant", array.astype(np.float32) if array.dtype.kind == "f" else array)

    def take_pixels(
        self,
        shape: Sequence[int | str],
        *,
        scale: float,
        mean: Sequence[float],
        std: Sequence[float],
        bgr: bool,
        nhwc: bool,
    ) -> None:
        """Replace the one input by uint8 NHWC RGB pixels of `shape`. The rest says what the model itself takes."""
        old = self.model.graph.inputs[0]
        readers = list(old.uses())
        pixels = ir.val(name_of(old), ir.DataType.UINT8, [None if size == "?" else size for size in shape])
        # TensorRT allows uint8 nowhere but in a Cast from an input.
        value = self.add("Cast", pixels, to=FLOAT)
        if not nhwc:
            value = self.add("Transpose", value, perm=[0, 3, 1, 2])
        if bgr and shape[3] == 3:
            value = self.add("Gather", value, [2, 1, 0], axis=3 if nhwc else 1)
        # The same steps as on the host, so that each value is rounded alike and falls on the same INT8 level.
        for op_type, numbers, neutral in (("Mul", [scale], 1), ("Sub", mean, 0), ("Div", std, 1)):
            if set(numbers) != {neutral}:
                value = self.add(op_type, value, np.reshape(numbers, (1, 1, 1, -1) if nhwc else (1, -1, 1, 1)) * 1.0)
        if old.dtype != FLOAT and any(reader.node.op_type != "Cast" for reader in readers):
            value = self.add("Cast", value, to=old.dtype)
        old.replace_all_uses_with(value)
        self.model.graph.inputs[0] = pixels

    def output(self, name: str) -> ir.Value:
        value = next(value for value in self.model.graph.outputs if value.name == name)
        return value if value.dtype == FLOAT else self.add("Cast", value, to=FLOAT)

    def give(self, value: ir.Value, name: str, sizes: Sequence[Any] | None = None) -> None:
        """Make `value` the one output, of these `sizes` after the batch. Without them, it replaces `name`."""
        outputs = self.model.graph.outputs
        value.dtype = FLOAT
        if sizes is None:
            self._editor.detach_output(next(old for old in outputs if old.name == name), value)
            return
        self.append_output(value, name, sizes)
        while len(outputs) > 1:
            outputs.pop(0)

    def append_output(self, value: ir.Value, name: str, sizes: Sequence[int]) -> None:
        outputs = self.model.graph.outputs
        value.name, value.shape = self._editor.fresh(name), ir.Shape([(outputs[0].shape or [None])[0], *sizes])
        value.dtype = FLOAT
        outputs.append(value)

    def columns(self, value: ir.Value, start: int, end: int = 2**31 - 1) -> ir.Value:
        """Return a slice of `value` along its last axis."""
        return self.add("Slice", value, [start], [end], [-1])

    def largest(self, value: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
        """Return the `count` largest values along the last axis, best first, and their indices."""
        values = self.add("TopK", value, [count], axis=-1)
        node = values.producer()
        assert node is not None
        node.resize_outputs(2)
        node.outputs[1].name = self._editor.fresh("fold/indices")
        return values, node.outputs[1]

    def rows(self, value: ir.Value, indices: ir.Value, width: int) -> ir.Value:
        """Return the rows of `value`, `[batch, rows, width]`, that `indices`, `[batch, count]`, select."""
        tiled = self.add("Tile", self.add("Unsqueeze", indices, [2]), [1, 1, width])
        return self.add("GatherElements", value, tiled, axis=1)
