"""Tensors in the Open Inference Protocol over HTTP, as JSON or with Triton's binary extension."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from optimizer.runtime import Array, Feed, InputError, np, suggest

# How many of a body's bytes are its JSON. The binary tensors follow those, in their order there.
JSON_LENGTH = "inference-header-content-length"
# Headers of `optimize serve`: the digest of the release's manifest, and the id of its engine.
RELEASE, ENGINE = "optimize-release", "optimize-engine"
_NUMBERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64")


def datatype(dtype: str) -> str:
    """Return the protocol's name for one of NumPy's types."""
    return dtype.upper().replace("FLOAT", "FP") if dtype in ("bool", *_NUMBERS) else "BYTES"


DTYPES = {datatype(name): name for name in ("bool", *_NUMBERS, "object")}


def _to_bytes(array: Array) -> bytes:
    if array.dtype.kind not in "OU":
        return array.tobytes()
    values = (value.encode() if isinstance(value, str) else value for value in array.ravel().tolist())
    return b"".join(len(value).to_bytes(4, "little") + value for value in values)


def write_tensors(arrays: Feed, binary: Collection[str]) -> tuple[list[dict[str, Any]], list[bytes]]:
    """Return each array's entry in the JSON, and the bytes of those that are named in `binary`."""
    entries, contents = [], []
    for name, array in arrays.items():
        entry: dict[str, Any] = {"name": name, "datatype": datatype(array.dtype.name), "shape": list(array.shape)}
        entries.append(entry)
        if name in binary:
            contents.append(_to_bytes(array))
            entry["parameters"] = {"binary_data_size": len(contents[-1])}
        else:
            entry["data"] = array.ravel().tolist()
    return entries, contents


def _strings(content: memoryview) -> Iterator[bytes]:
    while content:
        if (end := 4 + int.from_bytes(content[:4], "little")) > len(content):
            raise ValueError("an element is longer than the bytes that are left")
        yield bytes(content[4:end])
        content = content[end:]


def _from_json(data: Any, dtype: str) -> Array:
    with np.errstate(over="raise"):
        array = np.array(data, dtype)
    if dtype == "object" and not all(isinstance(value, str) for value in array.flat):
        raise ValueError("BYTES in JSON are texts")
    if array.dtype.kind in "biu" and not np.array_equal(array, np.array(data, float)):
        raise ValueError(f"its values are not all {datatype(dtype)}")
    return array


def _read_tensor(entry: Mapping[str, Any], content: memoryview | None) -> Array:
    if (dtype := DTYPES.get(entry["datatype"])) is None:
        raise ValueError(f"`{entry['datatype']}` is no datatype. {suggest(entry['datatype'], DTYPES).rstrip('.')}")
    if not all(type(size) is int and size >= 0 for size in entry["shape"]):
        raise ValueError("its shape is not a list of whole numbers from 0")
    if content is None:
        array = _from_json(entry["data"], dtype)
    else:
        # The copy is aligned, which a tensor after JSON of any length is not.
        array = np.array(list(_strings(content)), object) if dtype == "object" else np.frombuffer(content, dtype).copy()
    return array.reshape(entry["shape"])


def read_tensors(entries: Iterable[Any], binary: memoryview) -> Feed:
    """Return the arrays that these entries of the JSON describe. `binary` is the rest of the body."""
    found: Feed = {}
    for number, entry in enumerate(entries):
        try:
            parameters = dict(entry.get("parameters") or {})
            size = parameters.pop("binary_data_size", None)
            if parameters:
                raise ValueError(f"the parameter `{min(parameters)}` is not supported")
            if size is not None and not 0 <= size <= len(binary):
                raise ValueError(f"`binary_data_size` is {size}, and the body has {len(binary)} bytes left")
            if (name := str(entry["name"])) in found:
                raise ValueError(f"`{name}` is there twice")
            found[name] = _read_tensor(entry, None if size is None else binary[:size])
            binary = binary[size or 0 :]
        except KeyError as error:
            raise InputError(f"tensor {number} has no `{error.args[0]}`. Add it.") from error
        except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"tensor {number} cannot be read ({error}). Correct it.") from error
    if binary:
        raise InputError(f"the body has {len(binary)} bytes after its last tensor. Correct `binary_data_size`.")
    return found
