"""Writes a second graph beside a fused decoder, which takes one new token for each text and reads the same weights.

Once attention is told how many of the new tokens are padding, ONNX Runtime leaves out its kernels for single tokens.
"""

import json
from pathlib import Path

import onnx_ir as ir

from calibration.graphs.graph import data_input, name_of, tidy
from optimizer.backends.onnxruntime.decoders.attention import OPERATOR, operator_inputs
from optimizer.backends.onnxruntime.decoders.tokens import moves_rows
from optimizer.runtime.engines.onnxruntime_cuda_weights import STEP, WEIGHTS
from optimizer.runtime.generation import LOGITS_START

_SHARED = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT8)


def write(decoder: Path) -> None:
    """`decoder` must have its weights in a file beside it."""
    model = ir.load(decoder)
    for node in model.graph:
        if node.op_type == OPERATOR:
            node.replace_input_with(operator_inputs().index("query_seqlens"), None)
        elif moves_rows(node):
            node.outputs[0].replace_all_uses_with(data_input(node))
    model.graph.inputs.remove(next(value for value in model.graph.inputs if value.name == LOGITS_START))
    ir.save(tidy(model), decoder.with_name(STEP))
    weights = {
        name_of(value): [tensor.offset, tensor.dtype.numpy().name, tensor.shape.numpy()]
        for value in model.graph.initializers.values()
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.dtype in _SHARED
    }
    decoder.with_name(WEIGHTS).write_text(json.dumps(weights))
