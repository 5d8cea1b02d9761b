"""Cuts a graph in two: what some of its inputs alone decide, which can be computed once, and the rest."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibration.graphs.cost import COMPUTE
from calibration.graphs.graph import Feed, large_weights, load, name_of, normalize, tidy
from calibration.graphs.session import Session

ENCODED = "encoded."


def _reads_batch_size(node: ir.Node) -> bool:
    """Whether it gives an input's first size, which the exporter takes from whichever input it likes."""
    source, span = (
        node.inputs[0] if node.inputs else None,
        (node.attributes.get_int(key, 0) for key in ("start", "end")),
    )
    return node.op_type == "Shape" and source is not None and source.is_graph_input() and tuple(span) == (0, 1)


def _boundary_values(model: ir.Model, once: Collection[str]) -> list[ir.Value]:
    """Return the float tensors that layers compute from the inputs in `once` alone, and that the rest reads."""
    late = {value for value in model.graph.inputs if value.name not in once}
    costly: set[ir.Value] = set()
    for node in model.graph:
        if late.intersection(node.inputs) and not _reads_batch_size(node):
            late.update(node.outputs)
        elif node.op_type in COMPUTE or costly.intersection(node.inputs):
            costly.update(node.outputs)
    found: dict[ir.Value, None] = {}
    waiting = [v for node in model.graph if node.outputs[0] in late for v in node.inputs if v in costly]
    # Sizes are read again, and a Q/DQ pair stays beside the layer that it is for.
    for value in waiting:
        assert value is not None
        producer = value.producer()
        assert producer is not None
        if value.dtype and value.dtype.is_floating_point() and producer.op_type != "DequantizeLinear":
            found[value] = None
        else:
            waiting += [v for v in producer.inputs if v in costly]
    return list(found)


def _drop_unused_inputs(model: ir.Model) -> ir.Model:
    for value in [value for value in tidy(model).graph.inputs if not value.uses()]:
        model.graph.inputs.remove(value)
    return model


def split(model: ir.Model, once: Collection[str]) -> tuple[ir.Model, ir.Model]:
    """Return two models: one computes `encoded.N` from the inputs named in `once`, and the other takes those."""
    first, second = model.clone(), model.clone()
    outputs, read = _boundary_values(first, once), _boundary_values(second, once)
    for node in filter(_reads_batch_size, first.graph):
        node.replace_input_with(0, next(value for value in first.graph.inputs if value.name in once))
    first.graph.outputs.clear()
    first.graph.outputs.extend(outputs)
    for number, (given, taken) in enumerate(zip(outputs, read, strict=True)):
        given.name = f"{ENCODED}{number}"
        port = ir.val(name_of(given), taken.dtype, taken.shape)
        taken.replace_all_uses_with(port)
        second.graph.inputs.append(port)
    return _drop_unused_inputs(first), _drop_unused_inputs(second)


def share_weights(paths: Sequence[Path], file: Path) -> None:
    """Move the weights that all these models hold into one `file`, which must lie in or under each one's folder."""
    models = list(map(load, paths))
    weights = [{key: value for value, key in large_weights(model)} for model in models]
    tensors = {key: value.const_value for key, value in weights[0].items() if all(key in own for own in weights)}
    if not tensors:
        return
    with file.open("wb") as data:
        for key, tensor in tensors.items():
            assert tensor is not None
            place = data.tell(), data.write(tensor.tobytes())
            for path, own in zip(paths, weights, strict=True):
                where, shape = file.relative_to(path.parent).as_posix(), ir.Shape(tensor.shape.numpy())
                own[key].const_value = ir.ExternalTensor(
                    where, *place, tensor.dtype, shape=shape, name=name_of(own[key])
                )
    for path, model in zip(paths, models, strict=True):
        ir.save(model, path)


class StagedSession:
    """Runs a session's model in two stages, the first only when the inputs named in `once` have changed."""

    def __init__(self, session: Session, once: Collection[str]) -> None:
        self._first, self._second = map(session.of, split(normalize(load(session.path)), once))
        self._given: Feed = {}
        self._encoded: Feed = {}

    def run(self, feed: Feed) -> Feed:
        if not self._given or not all(np.array_equal(feed[name], array) for name, array in self._given.items()):
            self._given = {name: feed[name].copy() for name in self._first.inputs}
            self._encoded = self._first.run(feed)
        return self._second.run(feed | self._encoded)
