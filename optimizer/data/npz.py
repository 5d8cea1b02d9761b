"""NumPy archives, streamed so that their size does not matter."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import IO, Any

from optimizer.core.options import InputPath
from optimizer.data.base import DataSet
from optimizer.runtime import Array, Signature, Tensor, np, suggest
from optimizer.runtime.preprocess import GROUPS, NAMES, Batch, missing_input


class _NpyReader:
    """One array of an archive, read forwards along its first axis."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, name: str, opened: ExitStack) -> None:
        self._path, self._name, self._opened = path, name, opened
        with archive.open(name) as file:
            version = np.lib.format.read_magic(file)
            header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            self.shape, self._fortran_order, self.dtype = header(file)
            self._start = file.tell()
        self._whole: Array | None = None

    @cached_property
    def _file(self) -> IO[bytes]:
        # Members share no ZipFile: in Python 3.12.3, each would seek from where another one has just read.
        archive = self._opened.enter_context(zipfile.ZipFile(self._path))
        return self._opened.enter_context(archive.open(self._name))

    def _read_values(self, offset: int, count: int) -> Array:
        if self.dtype.hasobject:
            raise ValueError("it holds Python objects, which are never unpickled")
        self._file.seek(self._start + offset * self.dtype.itemsize)
        return np.frombuffer(self._file.read(count * self.dtype.itemsize), self.dtype, count)

    def read_rows(self, indices: Array) -> Array:
        if self._fortran_order or not self.shape:
            if self._whole is None:
                self._whole = self._read_values(0, prod(self.shape)).reshape(self.shape, order="F")
            return self._whole[indices] if self.shape else self._whole
        width = prod(self.shape[1:])
        return np.stack([self._read_values(int(index) * width, width).reshape(self.shape[1:]) for index in indices])


class Npz(DataSet):
    npz: InputPath
    """An archive with an array for each model input, samples along axis 0."""
    label: str | None = None
    """The array that holds the labels."""
    group: str | None = None
    """The array that `slices: group` divides the samples by."""

    @contextmanager
    def _open_arrays(self) -> Iterator[dict[str, _NpyReader]]:
        try:
            with zipfile.ZipFile(self.npz) as archive, ExitStack() as opened:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                yield {name.removesuffix(".npy"): _NpyReader(self.npz, archive, name, opened) for name in names}
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError) as error:
            raise self.error(f"{self.npz} is not a readable .npz archive ({error}). Use `numpy.savez`.") from error

    def outline(self) -> list[dict[str, Any]]:
        with self._open_arrays() as members:
            return [
                Tensor(name, "float32" if m.dtype.kind == "f" else m.dtype.name, ("batch", *m.shape[1:])).to_json()
                for name, m in members.items()
                if name not in (self.label, self.group) and m.shape
            ]

    def read(self, inputs: Signature) -> Iterator[Batch]:
        with self._open_arrays() as members:
            for role, name in (("labels", self.label), ("groups", self.group)):
                if name is not None and name not in members:
                    raise self.error(f"{self.npz.name} has no array `{name}` for {role}. {suggest(name, members)}")
            for tensor in inputs:
                if tensor.name not in members:
                    raise self.error(str(missing_input(tensor, members)))
            names = [tensor.name for tensor in inputs] + [self.label, self.group]
            counts = {name: members[name].shape[0] for name in names if name and members[name].shape}
            if len(set(counts.values())) > 1:
                lengths = ", ".join(f"{name} has {count}" for name, count in counts.items())
                raise self.error(f"the arrays of {self.npz.name} differ in their number of samples: {lengths}.")
            # An array with one axis more than its input holds a whole input for each sample.
            whole = {t.name for t in inputs if t.shape is not None and len(members[t.name].shape) == len(t.shape) + 1}
            size = 1 if whole else self.batch_size_for(inputs)
            count = next(iter(counts.values()), 1)
            classes = None
            if self.label and self.limit and count and len(members[self.label].shape) == 1:
                classes = members[self.label].read_rows(np.arange(count))
            groups = members[self.group].read_rows(np.arange(count)).astype(str) if self.group and count else None
            chosen = self.choose_rows(count, classes, None if groups is None else list(map(str, groups)))
            for start in range(0, len(chosen), size):
                rows = chosen[start : start + size]
                feed = {tensor.name: members[tensor.name].read_rows(rows) for tensor in inputs}
                labels = None if self.label is None else members[self.label].read_rows(rows)
                extras = {NAMES: np.array([f"{self.title(self.npz)}[{row}]" for row in rows])}
                if groups is not None:
                    extras[GROUPS] = groups[rows]
                yield Batch({n: np.asarray(a[0]) if n in whole else a for n, a in feed.items()}, labels, extras)
