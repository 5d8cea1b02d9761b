"""Makes one kernel of an RMS normalisation, with the residual sum before it, whatever casts lie within."""

import onnx_ir as ir

from calibration.graphs.graph import Editor, constant, name_of, producer_of, reduction_axes, tidy
from optimizer.backends.onnxruntime.fusion import DOMAIN, next_node, skip_casts, substitute


def _match(reciprocal: ir.Node) -> tuple[ir.Value, ir.Value, float, ir.Value] | None:
    """Return x, the weight, epsilon and the result of `weight * (x * 1 / sqrt(mean(x ** 2) + epsilon))`."""
    root = producer_of(reciprocal.inputs[0], "Sqrt")
    add = root and producer_of(root.inputs[0], "Add")
    mean = add and producer_of(add.inputs[0], "ReduceMean")
    square = mean and producer_of(mean.inputs[0], "Pow")
    normalised = next_node(reciprocal.outputs[0], "Mul")
    scaled = normalised and next_node(normalised.outputs[0], "Mul")
    if not (add and mean and square and normalised and scaled):
        return None
    source, epsilon, power = skip_casts(square.inputs[0]), constant(add.inputs[1]), constant(square.inputs[1])
    weight = next((value for value in scaled.inputs if constant(value) is not None), None)
    if source is None or weight is None or epsilon is None or power is None or epsilon.size * power.size != 1:
        return None
    whole_rows = len(source.shape or ()) == 3 and tuple(weight.shape or ()) == tuple(source.shape or ())[2:]
    axes = reduction_axes(mean)
    usual = power == 2 and axes is not None and list(axes) in ([-1], [2]) and skip_casts(normalised.inputs[0]) is source
    return (source, weight, float(epsilon.item()), scaled.outputs[0]) if whole_rows and usual else None


def _residual_sum(source: ir.Value) -> ir.Node | None:
    """Return the Add that gives `source`, if both its terms have that shape."""
    add = producer_of(source, "Add")
    alike = add and all(term is not None and term.shape == source.shape for term in add.inputs)
    return add if alike and not source.is_graph_output() else None


def fuse(model: ir.Model) -> ir.Model:
    """Fuse in place, and return `model`."""
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "Reciprocal"]:
        if (found := _match(node)) is None:
            continue
        source, weight, epsilon, result = found
        name = f"{name_of(node)}/norm"
        if source.dtype == result.dtype and (add := _residual_sum(source)):
            outputs = [ir.val(editor.fresh(name), result.dtype), ir.val(""), ir.val("")]
            outputs.append(ir.val(editor.fresh(f"{name}/sum"), source.dtype))
            inputs, label = [*add.inputs, weight], editor.fresh(f"{name}/fused")
            operator = "SkipSimplifiedLayerNormalization"
            model.graph.append(
                ir.node(operator, inputs, {"epsilon": epsilon}, domain=DOMAIN, outputs=outputs, name=label)
            )
            model.opset_imports[DOMAIN] = 1
            substitute(source, outputs[3])
            substitute(result, outputs[0])
        else:
            substitute(
                result,
                editor.add("SimplifiedLayerNormalization", [source, weight], name, result.dtype, epsilon=epsilon),
            )
    return tidy(model)
