"""Writes quantisation into a graph: Q/DQ pairs on activations, integer weights, and the dynamic form of a MatMul."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration import GraphError
from calibration.graphs.activations import Activation, activation_of, ramp_limits
from calibration.graphs.graph import Array, Editor, data_input, is_constant, name_of, operand, producer_of, tidy
from calibration.graphs.layers import WeightedLayer, as_layer
from calibration.graphs.precision import data_type
from calibration.precisions import FP8, INT8, UINT8
from calibration.quantize.equalize import Equalization
from calibration.quantize.placement import QdqPlacement
from calibration.quantize.scales import QuantGrid
from calibration.quantize.schemes import Encoding, PerBlock, PerTensor, Scheme
from calibration.quantize.weights import QuantizedWeights

# A row of zeros is divided by this.
_LEAST_PEAK = 1e-20


def check_writable(scheme: Scheme) -> None:
    """Raise GraphError if `scheme` has a format or a granularity that `QdqWriter` cannot write."""
    weights, activations = scheme.weights, scheme.activations
    if weights.format.onnx_type not in (INT8.onnx_type, FP8.onnx_type) or isinstance(weights.granularity, PerBlock):
        raise GraphError(f"weights cannot be {weights}. Use INT8 or FP8, per channel or per tensor.")
    if activations not in [Encoding(stored, PerTensor()) for stored in (INT8, UINT8, FP8)]:
        raise GraphError(f"activations cannot be {activations}. Use all of INT8, UINT8 or FP8, per tensor.")


def shield_float_layers(model: ir.Model) -> ir.Model:
    """Put a copy between each DQ and a float layer, in place, or ONNX Runtime would quantise that layer itself."""
    exposed = [
        node
        for node in model.graph
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        and producer_of(node.inputs[0], "DequantizeLinear")
        and is_constant(operand(node, 1))
    ]
    if not exposed:
        return model
    editor = Editor(model)
    for node in exposed:
        source = data_input(node)
        node.replace_input_with(0, editor.add("Sum", [source], f"{node.name}/float", source.dtype))
    return tidy(model)


def _becomes_gemm(layer: WeightedLayer) -> bool:
    """Whether ONNX Runtime joins this MatMul with its Add. A float bias would then bar the integer kernel."""
    shape = layer.input.shape
    return shape is not None and (len(shape) == 2 or shape.is_static())


class QdqWriter:
    """Quantises `model` in place."""

    def __init__(self, model: ir.Model, scheme: Scheme, equalization: Equalization) -> None:
        self._scheme = scheme
        self.editor = Editor(model)
        self._explicit, self._restored = equalization.explicit, equalization.restored
        self._smoothed: dict[ir.Value, ir.Value] = {}
        self._pairs: dict[ir.Value, ir.Value] = {}
        self._rows: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}

    def _channel_factors(self, value: ir.Value, label: str, factors: Array) -> ir.Value:
        """Return a constant to multiply `value` by: on axis 1 if a convolution reads or writes it, else the last."""
        nodes = (node for node in (value.producer(), *value.consumers()) if node is not None)
        rank = next((len(layer.weight.shape) for node in nodes if (layer := as_layer(node)) and layer.is_conv), 2)
        return self.editor.constant(f"{value.name}/{label}", factors.reshape(-1, *[1] * (rank - 2)).astype(np.float32))

    def _smooth(self, value: ir.Value) -> ir.Value:
        if value.name not in self._explicit:
            return value
        if value not in self._smoothed:
            factors = self._channel_factors(value, "smoothing", 1 / self._explicit[name_of(value)])
            self._smoothed[value] = self.editor.add("Mul", [value, factors], f"{value.name}/smoothed")
            self._smoothed[value].shape = value.shape
        return self._smoothed[value]

    def _add_pair(self, value: ir.Value, grid: QuantGrid) -> ir.Value:
        if value not in self._pairs:
            scale = self.editor.constant(f"{value.name}/scale", np.float32(grid.scale))
            zero = self.editor.constant(f"{value.name}/zero", np.array(grid.zero_point, data_type(grid.format).numpy()))
            integers = self.editor.add("QuantizeLinear", [value, scale, zero], f"{value.name}/quantized", zero.dtype)
            result = self.editor.add("DequantizeLinear", [integers, scale, zero], f"{value.name}/dequantized")
            integers.shape = result.shape = value.shape
            if value.name in self._restored:
                factors = self._channel_factors(value, "peaks", self._restored[name_of(value)])
                result = self.editor.add("Mul", [result, factors], f"{value.name}/restored")
            self._pairs[value] = result
        return self._pairs[value]

    def _quantize_gate(self, found: Activation) -> None:
        """Round the gate to 8 bits, so that it and the product are integer kernels. A ramp is a saturating Add."""
        editor, gate, product = self.editor, found.gate, found.nodes[-1]
        assert gate is not None
        source, name, opening, span = data_input(gate), name_of(gate), gate.outputs[0], 1.0
        zero = editor.constant(f"{name}/zero", np.uint8(0))
        if gate.op_type != "Sigmoid":
            low, high = ramp_limits(gate)
            one = editor.constant(f"{name}/one", np.uint8(1))
            shift = editor.constant(f"{name}/shift", np.float32(-low))
            offset = editor.add("DequantizeLinear", [one, shift, zero], f"{name}/offset")
            opening = editor.add("Add", [source, offset], f"{name}/shifted")
            span = high - low
        steps = [editor.constant(f"{name}/step", np.float32(size / UINT8.largest)) for size in (span, 1)]
        integers = editor.add("QuantizeLinear", [opening, steps[0], zero], f"{name}/quantized", zero.dtype)
        product.op_type = "Mul"
        product.resize_inputs(2)
        product.replace_input_with(0, source)
        product.replace_input_with(1, editor.add("DequantizeLinear", [integers, steps[1], zero], f"{name}/gate"))

    def write_activations(self, placement: QdqPlacement, grids: Mapping[str, QuantGrid]) -> None:
        graph = self.editor.model.graph
        gated = [activation_of(node.outputs[0]) for node in graph if node.outputs[0].name in placement.gated]
        for node in list(graph.all_nodes()):
            for index, value in enumerate(node.inputs):
                if value is None or value.name not in grids:
                    continue
                if value.name in placement.outputs or (name_of(node), index) in placement.edges:
                    node.replace_input_with(index, self._add_pair(self._smooth(value), grids[name_of(value)]))
        for value in [v for v in graph.outputs if v.name in placement.outputs]:
            self.editor.detach_output(value, self._add_pair(value, grids[name_of(value)]))
        for found in filter(None, gated):
            self._quantize_gate(found)

    def _add_dequantize(self, name: str, integers: Array, scales: Array, axis: int | None) -> ir.Value:
        parts = {"quantized": integers, "scale": scales, "zero": np.zeros(scales.shape, integers.dtype)}
        inputs = [self.editor.constant(f"{name}/{part}", array) for part, array in parts.items()]
        result = self.editor.add("DequantizeLinear", inputs, name, axis=axis)
        result.shape = ir.Shape(integers.shape)
        return result

    def write_weights(self, layer: WeightedLayer, weights: QuantizedWeights, integer_bias_scale: float | None) -> None:
        if (divisors := self._restored.get(name_of(layer.node.outputs[0]))) is not None:
            weights = replace(weights, scales=weights.scales / divisors, bias=weights.bias / divisors)
        layer.set_bias(self.editor, weights.bias)
        slot = layer.bias_slot
        if slot and integer_bias_scale is not None and (layer.node.op_type != "MatMul" or _becomes_gemm(layer)):
            scales = weights.scales * np.float32(integer_bias_scale)
            bias = np.rint(weights.bias.astype(np.float64) / scales).clip(-(2**30), 2**30).astype(np.int32)
            slot.node.replace_input_with(slot.position, self._add_dequantize(f"{layer.name}/bias", bias, scales, 0))
        integers = layer.from_matrix(weights.integers)
        if isinstance(self._scheme.weights.granularity, PerTensor):
            weight = self._add_dequantize(f"{layer.name}/weight", integers, weights.scales[0], None)
        else:
            weight = self._add_dequantize(f"{layer.name}/weight", integers, weights.scales, layer.output_axis)
        layer.node.replace_input_with(1, weight)

    def _reduce_rows(self, op_type: str, source: ir.Value) -> ir.Value:
        name = f"{source.name}/{op_type.lower()}"
        if self.editor.model.opset_imports[""] < 18:
            return self.editor.add(op_type, [source], name, axes=[-1])
        return self.editor.add(op_type, [source, self.editor.constant(f"{name}/axes", np.array([-1]))], name)

    def _quantize_rows(self, source: ir.Value, depth: float) -> tuple[ir.Value, ir.Value]:
        """Return each row scaled into the range from -`depth` to 1, after a Q/DQ pair, and what it was divided by."""
        if source not in self._rows:
            editor, name = self.editor, name_of(source)
            ends = [self._reduce_rows("ReduceMax", source), editor.constant(f"{name}/least", np.float32(_LEAST_PEAK))]
            if depth:
                factor = editor.constant(f"{name}/depth", np.float32(-1 / depth))
                ends.append(editor.add("Mul", [self._reduce_rows("ReduceMin", source), factor], f"{name}/troughs"))
            peaks = editor.add("Max", ends, f"{name}/peaks")
            unit = editor.add("Mul", [source, editor.add("Reciprocal", [peaks], f"{name}/gains")], f"{name}/unit")
            unit.shape = source.shape
            self._rows[source] = self._add_pair(unit, QuantGrid.covering(-depth, 1, self._scheme)), peaks
        return self._rows[source]

    def write_dynamic(self, layer: WeightedLayer, weights: QuantizedWeights, depth: float) -> None:
        """Write a product that finds a range for each row of its input as it runs. No row affects another's result."""
        editor, node, name = self.editor, layer.node, layer.name
        rows, peaks = self._quantize_rows(self._smooth(data_input(node)), depth)
        matrix = self._add_dequantize(f"{name}/weight", weights.integers[0, :, :, 0].T, weights.scales, 1)
        product = editor.add("MatMul", [rows, matrix], f"{name}/product")
        result = editor.add("Mul", [product, peaks], f"{name}/scaled")
        if node.op_type == "MatMul":
            layer.set_bias(editor, weights.bias)
        else:
            result = editor.add("Add", [result, editor.constant(f"{name}/bias", weights.bias)], f"{name}/biased")
        old, multiplier = node.outputs[0], product.producer()
        assert multiplier is not None
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        editor.model.graph.remove(node, safe=True)
        result.name, result.shape, product.shape = old.name, old.shape, old.shape
        multiplier.name = name
