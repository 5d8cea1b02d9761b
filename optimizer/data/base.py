"""What every data source offers, and the checks that all their batches go through."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from optimizer.data.preparation import Batch, Preparation
from optimizer.options import Share
from optimizer.storage import digests
from optimizer.system.lazy import np
from optimizer.tensors import profiles
from optimizer.tensors.arrays import Array
from optimizer.tensors.signature import Signature

if TYPE_CHECKING:
    from optimizer.options.implied import Implied

DEFAULT_BATCH = 8
# What a batch may say of each sample besides its label: a name to show, its group, and its annotations as JSON. Those
# of an image are its true boxes, in the pixels of the model's input.
NAMES, GROUPS, TRUTH = "names", "groups", "truth"


class DataSet(Preparation):
    batch_size: int | None = Field(None, ge=1)
    """Samples in a batch. The default is the model's fixed batch, or else 8."""
    limit: int | None = Field(None, ge=1)
    """Use only this many samples."""
    part: tuple[Share, Share] | None = None
    """Use this stretch of a seeded shuffle. `[0, 25%]` and `[25%, 1]` divide one source into two sets."""
    seed: int = Field(0, ge=0)
    """Seeds the choices that `part` and `limit` make, and random data."""

    synthetic: ClassVar[bool] = False
    # Whether its items are images, text or the like, which a subclass of `Preparation` turns into arrays.
    raw: ClassVar[bool] = False
    # Whether it makes its samples in the shape that the model's input states.
    adapts: ClassVar[bool] = False
    _name: str = PrivateAttr("data")
    _secret_file: bool = PrivateAttr(False)
    _stored: Path | None = PrivateAttr(None)

    def named(self, name: str) -> Self:
        self._name = name
        return self

    def conceal_file(self) -> None:
        """Keep its file's name out of its samples' names, which are stored and published."""
        self._secret_file = True

    def title(self, file: Path) -> str:
        """What its samples' names call the `file` that they come from."""
        return self._name if self._secret_file else file.name

    def read(self, inputs: Signature) -> Iterator[Batch]:
        """The source's batches, unchecked."""
        raise NotImplementedError

    def files_read(self, folder: Path) -> list[Path]:
        """The files that it reads in a folder that its options name. Its digest covers these and no others."""
        return digests.files_in(folder)

    def warnings(self) -> list[str]:
        """What the user may not expect of how it is read, such as labels that go unused."""
        return []

    @property
    def annotated(self) -> bool:
        """Whether its batches have a `TRUTH`."""
        return False

    @property
    def paired(self) -> bool:
        """Whether each input is made of two texts."""
        return False

    def class_names(self) -> list[str]:
        """From label 0, where the data names them all."""
        return []

    def categories(self) -> dict[int, str]:
        """The names of its boxes' classes, by their ids. Empty if those are the model's own numbers."""
        return {}

    def some_labels(self, inputs: Signature) -> Array | None:
        """Enough of its labels to show what form they have."""
        return next(self.batches(inputs)).labels if self.labelled else None

    def outline(self) -> list[dict[str, Any]]:
        """The inputs that the data implies, for exporting a model that gives no example. A name may be empty."""
        return []

    def staging(self) -> Implied | None:
        """A step that must write the samples to a file first. `stored_in` then says where."""
        return None

    def stored_in(self, folder: Path) -> Self:
        copy = self.model_copy()
        copy._stored = folder
        return copy

    @property
    def labelled(self) -> bool:
        return False

    @property
    def fixed_batches(self) -> bool:
        """Whether the user chose the batch size, so that it is not to be split to fit a profile."""
        return self.batch_size is not None

    def size_for(self, inputs: Signature) -> int:
        first = next((tensor.shape[0] for tensor in inputs if tensor.shape), None)
        return first if isinstance(first, int) else self.batch_size or DEFAULT_BATCH

    def batches(self, inputs: Signature) -> Iterator[Batch]:
        """Batches with exactly the model's inputs, in its types, and all finite."""
        start = 0
        for batch in self.read(inputs):
            checked = self.conformed(batch, inputs, start)
            yield checked
            start += next((len(array) for array in checked.feed.values() if array.ndim), 1)
        if not start:
            raise self.error("there are no samples in it.")

    def measures(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        """Each batch's input shapes, which a profile must cover."""
        return (profiles.measure(batch.feed, inputs) for batch in self.batches(inputs))

    def chosen(self, count: int, labels: Array | None = None) -> Array:
        """The indices that `part` and `limit` keep, of `count` samples. With `labels`, `limit` is stratified."""
        rows = np.arange(count)
        if self.part is not None:
            start, end = (round(share * count) for share in self.part)
            rows = np.sort(np.random.default_rng(self.seed).permutation(count)[start:end])
        if self.limit is None or self.limit >= len(rows):
            return rows
        edges = np.arange(self.limit + 1) * len(rows) // self.limit
        order = rows if labels is None or labels.ndim != 1 else rows[np.argsort(labels[rows], kind="stable")]
        return np.sort(order[np.random.default_rng(self.seed).integers(edges[:-1], edges[1:])])
