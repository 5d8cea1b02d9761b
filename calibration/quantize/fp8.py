"""FP8 (E4M3) Q/DQ, with attention in the form that TensorRT fuses."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibration.graphs.graph import Editor, constant, data_input, name_of, raise_opset, sole_consumer, tidy
from calibration.precisions import Precision
from calibration.quantize.int8 import Int8Settings, Quantizer
from calibration.quantize.schemes import FP8_SCHEME
from calibration.rewrites.qdq_pairs import quantizer_of
from calibration.statistics import Statistics

OPSET = 19


def _scale_queries_first(model: ir.Model) -> ir.Model:
    """Move a constant factor on attention's scores ahead of the queries' Q node, in place. They round as before."""
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "MatMul"]:
        quantizer, dequantizer = quantizer_of(node.inputs[0]), data_input(node).producer()
        scaling = sole_consumer(node.outputs[0], "Mul", "Div")
        if not (quantizer and dequantizer and scaling and quantizer_of(node.inputs[1])):
            continue
        given, scale = constant(scaling.inputs[1]), constant(quantizer.inputs[1])
        if given is None or scale is None or given.size != 1 or given.item() <= 0 or len(dequantizer.successors()) > 1:
            continue
        factor = np.float32(given.item() if scaling.op_type == "Mul" else 1 / given.item())
        inputs = [data_input(quantizer), editor.constant(f"{node.name}/factor", factor)]
        quantizer.replace_input_with(0, editor.add("Mul", inputs, f"{node.name}/queries"))
        scaled = editor.constant(f"{node.name}/scale", scale * factor)
        quantizer.replace_input_with(1, scaled)
        dequantizer.replace_input_with(1, scaled)
        if not scaling.outputs[0].is_graph_output():
            scaling.outputs[0].replace_all_uses_with(node.outputs[0])
        else:
            scaling.replace_input_with(1, editor.constant(f"{node.name}/one", np.float32(1)))
    return tidy(model)


class Fp8Quantizer(Quantizer):
    """FP8 keeps its digits at any magnitude, so each scale is the tensor's peak over 448, and nothing is equalised."""

    def __init__(
        self,
        model: ir.Model,
        statistics: Statistics,
        float_format: Precision,
        exclude: tuple[str, ...],
        *,
        attention: bool,
    ) -> None:
        model = raise_opset(model, OPSET)
        probabilities = {name_of(node.outputs[0]): 1.0 for node in model.graph if node.op_type == "Softmax"}
        settings = Int8Settings(method="minmax", equalize=False, exclude=exclude, ranges=probabilities)
        scheme = replace(FP8_SCHEME, float_format=float_format, attention=attention)
        super().__init__(model, statistics, scheme, settings)

    def emit(self, chosen: Collection[str], part: ir.Model | None = None) -> ir.Model:
        return _scale_queries_first(super().emit(chosen, part))
