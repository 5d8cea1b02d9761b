"""How raw items become a model's inputs. A release carries this, and a data set is this with items to prepare."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import PrivateAttr

from optimizer.errors import InputError
from optimizer.options import Options
from optimizer.system.lazy import np
from optimizer.tensors import generation
from optimizer.tensors.arrays import Array, Feed
from optimizer.tensors.signature import Signature, Tensor, spell

if TYPE_CHECKING:
    from optimizer.frameworks.companions import Companions

# Among a batch's extras, where an item takes several rows, as a long text's windows do: the number of each row's item.
ITEMS = "items"


@dataclass(frozen=True)
class Batch:
    feed: Feed
    labels: Array | None = None
    # What else is known of each row, such as where its tokens lie in the text.
    extras: Feed = field(default_factory=dict)

    def fingerprints(self) -> list[str]:
        """A short digest of each sample, to tell whether two data sets overlap."""
        arrays = [array for _, array in sorted(self.feed.items()) if array.ndim]
        rows = zip(*(array for array in arrays if len(array) == len(arrays[0])), strict=True)
        return [hashlib.sha256(b"".join(part.tobytes() for part in row)).hexdigest()[:16] for row in rows]


class Preparation(Options):
    # This one takes arrays as they are. A subclass's fields are its settings.

    # Its key in `optimizer.data.PREPARATIONS`.
    kind: ClassVar[str] = "arrays"
    # The data set that it is, if it is one.
    _name: str = PrivateAttr("")

    def error(self, message: str) -> InputError:
        return InputError(f"data.{self._name}: {message}" if self._name else message)

    @property
    def packages(self) -> tuple[str, ...]:
        """The distributions whose versions the samples depend on."""
        return ()

    @classmethod
    def for_model(cls, model: Companions, inputs: Signature) -> Self | None:
        """The model's own, for a recipe whose data is arrays. None if the model does not take items of this kind."""
        return cls()

    def completed(self, model: Companions) -> Self:
        """With what the recipe left out filled in from the files that come with the model."""
        return self

    def with_defaults(self, options: Mapping[str, Any]) -> Self:
        """With what is still left out filled in from `options`, which are the task's."""
        return self.revised({key: value for key, value in options.items() if key not in self.model_fields_set})

    def guess(self, defaults: Mapping[str, Any], inputs: Signature) -> dict[str, Any]:
        """The settings that neither the user nor the model has confirmed, once it has the task's `defaults`."""
        return {}

    def revised(self, options: Mapping[str, Any]) -> Self:
        if not options:
            return self
        given = {name: getattr(self, name) for name in self.model_fields_set}
        copy = self.model_validate(given | dict(options))
        copy.__pydantic_private__ = dict(self.__pydantic_private__ or {})
        return copy

    def store(self, folder: Path) -> dict[str, Any]:
        """Write the files that it needs into `folder`, and return the rest of its settings as JSON."""
        return self.model_dump(mode="json")

    @classmethod
    def restored(cls, settings: Mapping[str, Any], folder: Path) -> Self:
        """The reverse of `store`."""
        return cls.model_validate(settings, context={"inert": True})

    def prepare(self, items: Sequence[Any], inputs: Signature) -> Iterator[Batch]:
        """`items` in order, in as few batches as their shapes allow. Each is an array, or a dict of them by input."""
        for item in items:
            if len(inputs) > 1 and not isinstance(item, Mapping):
                raise self.error(f"an item must be a dict of arrays for {', '.join(map(str, inputs))}.")
            named = item if isinstance(item, Mapping) else {inputs[0].name: item}
            ranks = {tensor.name: len(tensor.shape or ()) for tensor in inputs}
            yield Batch({name: np.array(value, ndmin=ranks.get(name, 0)) for name, value in named.items()})

    def conformed(self, batch: Batch, inputs: Signature, start: int) -> Batch:
        """With exactly the model's inputs, in its types, and all finite. `start` is its first sample's number."""
        given = generation.completed(batch.feed, inputs)
        if missing := [tensor for tensor in inputs if tensor.name not in given]:
            raise self.lacking(missing[0], batch.feed)
        feed = {tensor.name: self._conformed(given[tensor.name], tensor, start) for tensor in inputs}
        return Batch(feed, batch.labels, batch.extras)

    def lacking(self, tensor: Tensor, names: Any) -> InputError:
        return self.error(f"nothing is named like the model's input {tensor}. It has: {', '.join(names)}. Rename one.")

    def _conformed(self, array: Array, tensor: Tensor, start: int) -> Array:
        dtype = np.dtype(tensor.dtype)
        if tensor.pixels and array.dtype != dtype:
            raise self.error("a folded engine takes uint8 pixels. Give its entries an `images` data set, with `data`.")
        if not tensor.admits(array.shape, any_batch=True):
            raise self.error(f"a batch of shape {spell(array.shape)} does not fit the model's input {tensor}.")
        if dtype.kind == "O" and array.dtype.kind in "UO":
            return array.astype(str)
        if array.dtype.kind not in "fiub" or dtype.kind == "O":
            raise self.error(f"`{tensor.name}` holds {array.dtype} values, and the model's input is {tensor}.")
        with np.errstate(all="ignore"):
            result = np.asarray(array, dtype, order="C")
        if dtype.kind == "f" and not np.isfinite(result).all():
            sample = start + int(np.argwhere(~np.isfinite(np.atleast_1d(result)))[0][0])
            raise self.error(f"sample {sample} of `{tensor.name}` holds NaN or infinity. Repair or remove it.")
        if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(result, array):
            raise self.error(f"the {array.dtype} values of `{tensor.name}` do not fit the model's input {tensor}.")
        return result
