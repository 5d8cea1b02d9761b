"""What every data source offers, and the checks that all their batches go through."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from optimizer.errors import InputError
from optimizer.options import Options, Share
from optimizer.storage import digests
from optimizer.system.lazy import np
from optimizer.tensors import profiles
from optimizer.tensors.arrays import Array, Feed
from optimizer.tensors.signature import Signature, Tensor, spell

if TYPE_CHECKING:
    from optimizer.frameworks.companions import Companions
    from optimizer.options.implied import Implied

DEFAULT_BATCH = 8
# What a batch may say of each sample besides its label: a name to show, its group for slices, and for an image, its
# height and width as the model sees it, and its true boxes there as JSON.
NAMES, GROUPS, FRAMES, TRUTH = "names", "groups", "frames", "truth"


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: Array | None = None
    extras: Feed = field(default_factory=dict)

    def fingerprints(self) -> list[str]:
        """A short digest of each sample, to tell whether two data sets overlap."""
        arrays = [array for _, array in sorted(self.feed.items()) if array.ndim]
        rows = zip(*(array for array in arrays if len(array) == len(arrays[0])), strict=True)
        return [hashlib.sha256(b"".join(part.tobytes() for part in row)).hexdigest()[:16] for row in rows]


class DataSet(Options):
    batch_size: int | None = Field(None, ge=1)
    """Samples in a batch. The default is the model's fixed batch, or else 8."""
    limit: int | None = Field(None, ge=1)
    """Use only this many samples."""
    part: tuple[Share, Share] | None = None
    """Use this stretch of a seeded shuffle. `[0, 25%]` and `[25%, 1]` divide one source into two sets."""
    seed: int = Field(0, ge=0)
    """Seeds the choices that `part` and `limit` make, and random data."""

    synthetic: ClassVar[bool] = False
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

    def error(self, message: str) -> InputError:
        return InputError(f"data.{self._name}: {message}")

    def read(self, inputs: Signature) -> Iterator[Batch]:
        """The source's batches, unchecked."""
        raise NotImplementedError

    def files_read(self, folder: Path) -> list[Path]:
        """The files that it reads in a folder that its options name. Its digest covers these and no others."""
        return digests.files_in(folder)

    def completed(self, model: Companions) -> Self:
        """With what the recipe left out filled in from the files that come with the model."""
        return self

    def warnings(self) -> list[str]:
        """What the user may not expect of how it is read, such as labels that go unused."""
        return []

    def revised(self, options: Mapping[str, Any]) -> Self:
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(given | dict(options)).named(self._name) if options else self

    @property
    def packages(self) -> tuple[str, ...]:
        """The distributions whose versions the samples depend on."""
        return ()

    @property
    def annotated(self) -> bool:
        """Whether it has true boxes."""
        return False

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
            if missing := [tensor for tensor in inputs if tensor.name not in batch.feed]:
                raise self.lacking(missing[0], batch.feed)
            feed = {tensor.name: self._conformed(batch.feed[tensor.name], tensor, start) for tensor in inputs}
            yield Batch(feed, batch.labels, batch.extras)
            start += next((len(array) for array in feed.values() if array.ndim), 1)
        if not start:
            raise self.error("there are no samples in it.")

    def measures(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        """Each batch's input shapes, which a profile must cover."""
        return (profiles.measure(batch.feed, inputs) for batch in self.batches(inputs))

    def lacking(self, tensor: Tensor, names: Any) -> InputError:
        return self.error(f"nothing is named like the model's input {tensor}. It has: {', '.join(names)}. Rename one.")

    def _conformed(self, array: Array, tensor: Tensor, start: int) -> Array:
        dtype = np.dtype(tensor.dtype)
        if not tensor.admits(array.shape, any_batch=True):
            raise self.error(f"a batch of shape {spell(array.shape)} does not fit the model's input {tensor}.")
        if array.dtype.kind not in "fiub":
            raise self.error(f"`{tensor.name}` holds {array.dtype} values, and the model's input is {tensor}.")
        with np.errstate(all="ignore"):
            result = np.asarray(array, dtype, order="C")
        if dtype.kind == "f" and not np.isfinite(result).all():
            sample = start + int(np.argwhere(~np.isfinite(np.atleast_1d(result)))[0][0])
            raise self.error(f"sample {sample} of `{tensor.name}` holds NaN or infinity. Repair or remove it.")
        if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(result, array):
            raise self.error(f"the {array.dtype} values of `{tensor.name}` do not fit the model's input {tensor}.")
        return result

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
