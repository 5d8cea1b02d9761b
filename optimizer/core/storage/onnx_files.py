"""An ONNX file and the files that hold its external weights. onnx is imported only when one is read."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from optimizer.runtime import InputError
from optimizer.runtime.files import is_inside

if TYPE_CHECKING:
    import onnx_ir as ir

_PLAIN_OPSET = 13


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(30).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, not the model. Run `git lfs pull`.")


def parse(path: Path) -> ir.Model:
    """Return the graph alone. Its external weights need not be there."""
    import onnx_ir as ir
    from google.protobuf.message import DecodeError

    refuse_pointer(path)
    try:
        model = ir.load(path, format="protobuf")
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        if isinstance(error, ir.serde.SerdeError) and b"ZipMap" in path.read_bytes():
            problem = f"{path} ends in a ZipMap, whose dictionaries are not tensors"
            raise InputError(f"{problem}. Export the model with `zipmap=False`.") from error
        raise InputError(f"{path} is not an ONNX model, or is cut short ({error}). Copy or export it again.") from error
    if not model.graph.outputs or not model.opset_imports:
        raise InputError(f"{path} is not an ONNX model, or is cut short: it has no output or opset. Export it again.")
    # A graph of `ai.onnx.ml` operators alone need not name the standard opset.
    model.opset_imports.setdefault("", _PLAIN_OPSET)
    return model


def _external(model: ir.Model, path: Path) -> Iterator[ir.ExternalTensor]:
    import onnx_ir as ir

    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = (attribute for node in model.graph.all_nodes() for attribute in node.attributes.values())
    tensors += [attribute.value for attribute in attributes if attribute.type == ir.AttributeType.TENSOR]
    for tensor in (tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)):
        # A link may lead anywhere that the model's own file does, as in a hub's cache, and nowhere else.
        real, homes = (path.parent / tensor.location).resolve(), (path.parent.resolve(), path.resolve().parent)
        if not is_inside(str(tensor.location)) or not any(map(real.is_relative_to, homes)):
            raise InputError(f"{path} keeps weights in {tensor.location}, outside its folder. Save them beside it.")
        yield tensor


def external_names(path: Path) -> set[str]:
    return {str(tensor.location) for tensor in _external(parse(path), path)}


def read(path: Path) -> tuple[ir.Model, set[Path]]:
    """Return the model, and the files that hold its external weights."""
    model, files = parse(path), set()
    for tensor in _external(model, path):
        file = path.parent / tensor.location
        if not file.is_file() or file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(f"{file} holds the weights of {path.name}, and is missing or cut short. Copy it again.")
        tensor.base_dir = path.parent.absolute()
        files.add(file)
    return model, files
