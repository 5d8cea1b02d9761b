"""Files of name-to-array dicts, written and read one at a time: a line of JSON names, then each array as `.npy`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from optimizer.system.lazy import np

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
Feed = dict[str, Array]


@contextmanager
def writing(path: Path) -> Iterator[Callable[[Mapping[str, Array]], None]]:
    with path.open("wb") as file:

        def write(arrays: Mapping[str, Array]) -> None:
            file.write(json.dumps(list(arrays)).encode() + b"\n")
            for array in arrays.values():
                np.lib.format.write_array(file, np.asarray(array, order="C"), allow_pickle=False)

        yield write


def write_all(path: Path, batches: Iterable[Mapping[str, Array]]) -> None:
    with writing(path) as write:
        for batch in batches:
            write(batch)


def with_text(arrays: Mapping[str, Array]) -> Feed:
    """Runtimes give strings as Python objects, which can be neither stored nor compared as arrays."""
    return {name: array.astype(str) if array.dtype == object else array for name, array in arrays.items()}


def read(path: Path) -> Iterator[Feed]:
    with path.open("rb") as file:
        while line := file.readline():
            yield {name: np.lib.format.read_array(file, allow_pickle=False) for name in json.loads(line)}
