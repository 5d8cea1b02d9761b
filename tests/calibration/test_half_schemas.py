"""Every operator test that onnx ships, through the FP16 conversion."""

import warnings

import onnx
import onnx_ir as ir
from onnx.backend.test.case.node import collect_testcases

from calibration import half
from calibration.graphs import graph


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def test_a_valid_graph_stays_valid_and_keeps_its_interface():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases() if "expanded" not in case.name and is_valid(case.model)]
    broken, narrowed = [], 0
    for case in cases:
        model = graph.normalize(ir.from_proto(case.model))
        converted = half.convert(model).model
        narrowed += any(v.dtype == ir.DataType.FLOAT16 for node in converted.graph for v in node.outputs)
        same = [v.type for v in converted.graph.outputs] == [v.type for v in model.graph.outputs]
        if not (same and is_valid(ir.to_proto(converted))):
            broken.append(case.name)
    assert (broken, narrowed > 400) == ([], True)
