"""NumPy's `.npy` files: one with all the samples, or a folder with one for each."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from optimizer.core.options import InputPath
from optimizer.data.base import DataSet
from optimizer.data.folders import class_folders, find_files, folder_classes, folder_labels
from optimizer.runtime import Array, Signature, Tensor, np
from optimizer.runtime.preprocess import NAMES, Batch


class Npy(DataSet):
    npy: InputPath
    """A file with samples along axis 0, or a folder with a file for each sample, which sub-folders may label: by their
    numbers, or else by their rank. The model must have one input."""
    labels: InputPath | None = None
    """A `.npy` file with a label for each sample, in order."""

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if self.npy.is_dir() and not self.files_read(self.npy):
            raise ValueError(f"there are no `.npy` files in {self.npy}.")
        return self

    def files_read(self, folder: Path) -> list[Path]:
        return [path for path in find_files(folder, [".npy"]) if path != self.labels]

    def _load(self, path: Path) -> Array:
        try:
            return np.lib.format.open_memmap(path, "r")
        except (OSError, ValueError, EOFError) as error:
            raise self.error(f"{path} is not a readable .npy file ({error}). Write it with `numpy.save`.") from error

    def _class_folders(self) -> list[str]:
        return class_folders(self.npy, self.files_read(self.npy)) if self.npy.is_dir() else []

    @property
    def labelled(self) -> bool:
        return bool(self.labels or self._class_folders())

    def class_names(self) -> list[str]:
        return [] if self.labels else folder_classes(self._class_folders())

    def _read_labels(self) -> Array | None:
        if self.labels:
            return self._load(self.labels)
        numbers = folder_labels(folders := self._class_folders())
        return np.array([numbers[name] for name in folders]) if folders else None

    def outline(self) -> list[dict[str, Any]]:
        first = self._load(self.files_read(self.npy)[0])[None] if self.npy.is_dir() else self._load(self.npy)
        dtype = "float32" if first.dtype.kind == "f" else first.dtype.name
        return [Tensor("", dtype, ("batch", *first.shape[1:])).to_json()]

    def read(self, inputs: Signature) -> Iterator[Batch]:
        if len(inputs) != 1:
            raise self.error(f"`npy` feeds one input, and the model has {', '.join(map(str, inputs))}. Use `npz`.")
        files = self.files_read(self.npy) if self.npy.is_dir() else []
        whole = np.zeros(len(files)) if files else np.atleast_1d(self._load(self.npy))
        labels = self._read_labels()
        if labels is not None and labels.shape[:1] != (len(whole),):
            raise self.error(f"there are {len(whole)} samples, and {self.labels} has the shape {list(labels.shape)}.")

        def sample(row: int) -> Array:
            array = self._load(files[row]) if files else np.asarray(whole[row])
            # It may have been saved as a batch of one.
            return array[0] if array.ndim == len(inputs[0].shape or "") and array.shape[:1] == (1,) else array

        def name(row: int) -> str:
            return files[row].relative_to(self.npy).as_posix() if files else f"{self.title(self.npy)}[{row}]"

        chosen, size = self.choose_rows(len(whole), labels), self.batch_size_for(inputs)
        for start in range(0, len(chosen), size):
            for _, group in groupby(chosen[start : start + size], lambda row: sample(row).shape):
                rows = list(group)
                feed = {inputs[0].name: np.stack(list(map(sample, rows)))}
                extras = {NAMES: np.array(list(map(name, rows)))}
                yield Batch(feed, None if labels is None else np.asarray(labels[rows]), extras)
