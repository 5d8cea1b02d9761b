"""From raw items to batches of a model's inputs."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar, NamedTuple

from optimizer.runtime import Array, Feed, InputError, Signature, Tensor, generation, np
from optimizer.runtime.batching import on_host
from optimizer.runtime.settings import NOT_A_SETTING, Settings
from optimizer.runtime.tensors import spell

# Among a batch's extras, where an item takes several rows, as a long text's windows do: the number of each row's item.
ITEMS = "items"
# False for each token that is padding.
TOKEN_MASK = "real"
# From a data set: each row's name to show, its group, and its annotations as JSON.
NAMES, GROUPS, ANNOTATIONS = "names", "groups", "truth"


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: Array | None = None
    # What else is known of each row, such as where its tokens lie in the text.
    extras: Feed = field(default_factory=dict)

    def fingerprints(self) -> list[str]:
        """Return a short digest of each sample, to tell whether two data sets overlap."""
        arrays = [array for _, array in sorted(self.feed.items()) if array.ndim]
        rows = zip(*(array for array in arrays if len(array) == len(arrays[0])), strict=True)
        return [hashlib.sha256(b"".join(part.tobytes() for part in row)).hexdigest()[:16] for row in rows]


class Encoded(NamedTuple):
    """An item that has been read, and is in no batch yet."""

    value: Any
    # Items of equal forms may share a batch.
    form: Hashable
    # Of a text: its length, and how many windows it is read in.
    tokens: int = 0
    rows: int = 1


class Preprocessor(Settings):
    """Takes arrays as they are. Its subclasses take images, audio and text, and their fields are a data set's keys."""

    kind: ClassVar[str] = "arrays"
    # The distributions whose versions its batches depend on.
    packages: ClassVar[tuple[str, ...]] = ()
    # The content of the files that it needs, by name.
    files: Mapping[str, bytes] = field(default_factory=dict, metadata=NOT_A_SETTING, repr=False)

    def files_to_save(self) -> Mapping[str, bytes]:
        return self.files

    def read(self, items: Sequence[Any], inputs: Signature) -> list[Encoded]:
        """Do all that an item needs by itself. Here each is an array or a dict of them, and is a batch already."""
        if len(inputs) > 1 and not all(isinstance(item, Mapping) for item in items):
            raise InputError(f"an item must be a dict of arrays for {', '.join(map(str, inputs))}.")
        ranks = {tensor.name: len(tensor.shape or ()) for tensor in inputs}
        named = (item if isinstance(item, Mapping) else {inputs[0].name: item} for item in items)
        feeds = ({name: np.array(value, ndmin=ranks.get(name, 0)) for name, value in own.items()} for own in named)
        return [Encoded(feed, form=object()) for feed in feeds]

    def count_tokens(self, item: Encoded) -> int:
        """Return how many tokens of the item the model reads, without padding."""
        return 0

    def collate(self, items: Sequence[Encoded], inputs: Signature, length: int = 0) -> Batch:
        """Join items of one form. Texts are padded to at least `length`."""
        (item,) = items
        return Batch(item.value)

    def prepare(self, items: Sequence[Any], inputs: Signature) -> Iterator[Batch]:
        """Yield `items` in order and in the host's memory, in as few batches as their forms allow."""
        for _, group in groupby(self.read(items, inputs), key=lambda item: item.form):
            batch = self.collate(list(group), inputs)
            yield Batch(on_host(batch.feed), extras=on_host(batch.extras))


def conform(batch: Batch, inputs: Signature, start: int = 0) -> Batch:
    """Return it with exactly the model's inputs, in their types, and all finite. `start` numbers its first sample."""
    given = generation.with_empty_cache(batch.feed, inputs)
    if missing := [tensor for tensor in inputs if tensor.name not in given]:
        raise missing_input(missing[0], batch.feed)
    return replace(batch, feed={tensor.name: _cast(given[tensor.name], tensor, start) for tensor in inputs})


def missing_input(tensor: Tensor, names: Iterable[str]) -> InputError:
    return InputError(f"nothing is named like the model's input {tensor}. It has: {', '.join(names)}. Rename one.")


def _cast(array: Array, tensor: Tensor, start: int) -> Array:
    dtype = np.dtype(tensor.dtype)
    if tensor.pixels and array.dtype != dtype:
        raise InputError("a folded engine takes uint8 pixels. Give its entries an `images` data set, with `data`.")
    if not tensor.admits(array.shape, any_batch=True):
        raise InputError(f"a batch of shape {spell(array.shape)} does not fit the model's input {tensor}.")
    if array.dtype == dtype and not isinstance(array, np.ndarray):
        return array
    if dtype.kind == "O" and array.dtype.kind in "UO":
        return array.astype(str)
    if array.dtype.kind not in "fiub" or dtype.kind == "O":
        raise InputError(f"`{tensor.name}` holds {array.dtype} values, and the model's input is {tensor}.")
    with np.errstate(all="ignore"):
        result = np.asarray(array, dtype, order="C")
    if dtype.kind == "f" and not np.isfinite(result).all():
        sample = start + int(np.argwhere(~np.isfinite(np.atleast_1d(result)))[0][0])
        raise InputError(f"sample {sample} of `{tensor.name}` holds NaN or infinity. Repair or remove it.")
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(result, array):
        raise InputError(f"the {array.dtype} values of `{tensor.name}` do not fit the model's input {tensor}.")
    return result


def token_mask(feed: Feed) -> Feed:
    """Return the extras that say where `feed` is padding. They are empty if it has no mask of tokens."""
    masks = (a for name, a in sorted(feed.items()) if "mask" in name.lower() and a.ndim == 2 and a.size)
    mask = next((mask for mask in masks if ((mask == 0) | (mask == 1)).all()), None)
    return {} if mask is None else {TOKEN_MASK: mask != 0}
