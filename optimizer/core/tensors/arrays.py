"""Files of name-to-array dicts, written and read one at a time: a line of JSON names, then each array as `.npy`."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from optimizer.runtime import Array, Feed, np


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


def read(path: Path) -> Iterator[Feed]:
    with path.open("rb") as file:
        while line := file.readline():
            yield {name: np.lib.format.read_array(file, allow_pickle=False) for name in json.loads(line)}
