"""Detection heads for a runtime whose convolutions write channels last.

Such a head splits its channels into anchors and their fields, and moves the fields last. The runtime would first
reorder the whole tensor to channels first, only to undo that value by value.
"""

import onnx_ir as ir

from calibration.graphs.graph import Editor, attribute, data_input, name_of, producer_of, tidy

# Where each axis of `[batch, anchors, fields, height, width]` lies once the channels are last.
_PLACES = (0, 3, 4, 1, 2)
_FIELDS = 2


def _splits_channels(reshape: ir.Node) -> bool:
    before, after = data_input(reshape).shape, reshape.outputs[0].shape
    if before is None or after is None or (len(before), len(after)) != (4, 5) or after.has_unknown_dim():
        return False
    same = (before[0], *before[2:]) == (after[0], *after[3:])
    return same and all(isinstance(size, int) for size in after[1:3])


def rewrite(model: ir.Model) -> ir.Model:
    """Move the channels last before they are split, in place. Returns `model`."""
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "Transpose"]:
        reshape, order = producer_of(node.inputs[0], "Reshape"), list(attribute(node, "perm", ()))
        if reshape and producer_of(reshape.inputs[0], "Conv") and order[-1:] == [_FIELDS] and _splits_channels(reshape):
            name, split = name_of(node), reshape.outputs[0]
            last = editor.add("Transpose", [reshape.inputs[0]], f"{name}/last", split.dtype, perm=[0, 2, 3, 1])
            shape = editor.constant(f"{name}/shape", [0, 0, 0, *tuple(split.shape or ())[1:3]])
            node.replace_input_with(0, editor.add("Reshape", [last, shape], f"{name}/split", split.dtype))
            node.attributes["perm"] = ir.AttrInt64s("perm", [_PLACES[axis] for axis in order])
    return tidy(model)
