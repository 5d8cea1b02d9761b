"""From raw items to results, with a release's own engine and processor."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from optimizer.backends import Engine, Runner
from optimizer.data import Batch, Preparation
from optimizer.data.base import DEFAULT_BATCH
from optimizer.data.tokenizing import CUT
from optimizer.errors import InputError
from optimizer.metrics.processor import Processor
from optimizer.metrics.reference import padding_extras
from optimizer.metrics.task import Sample, samples
from optimizer.system.lazy import np
from optimizer.tensors import feeds, profiles
from optimizer.tensors.arrays import Feed
from optimizer.tensors.generation import GENERATED
from optimizer.tensors.signature import Signature

if TYPE_CHECKING:
    from optimizer.tensors.decoding import Decoder

_ARRAY_FILES = (".npy", ".npz")


@dataclass(frozen=True)
class Item:
    value: Any
    # What an error calls it, such as `items[3]` or `queries.txt:4`.
    place: str

    def __str__(self) -> str:
        if isinstance(self.value, os.PathLike):
            return f"{self.place} ({os.fspath(self.value)!r})"
        if isinstance(self.value, str | list | tuple):
            shortened = reprlib.Repr()
            shortened.maxstring, shortened.maxlevel = 80, 1
            return f"{self.place} ({shortened.repr(self.value)})"
        return self.place


def _read_arrays(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            found = np.load(file)
            return found if isinstance(found, np.ndarray) else dict(found)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"this cannot be read as arrays ({error}). Write it with `numpy.save`.") from error


def _plain(result: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    return json.loads(json.dumps(result, default=lambda array: array.tolist()), parse_constant=lambda _: None)


class Predictor:
    def __init__(self, processor: Processor, engine: Engine, runner: Runner) -> None:
        self.processor = processor
        self._profiles = engine.profiles
        self._new_tokens: int | None = None
        self._inputs = profiles.narrowed(engine.inputs, engine.profiles)
        self._run = engine.fitted(runner)
        self._decoder = (
            engine.description.decoder(runner.run, engine.profiles) if engine.description.generation else None
        )
        first = next((tensor for tensor in self._inputs if tensor.shape), None)
        if first and first.shape and isinstance(first.shape[0], int):
            self._batch = first.shape[0]
        else:
            least = (p[first.name]["min"][0] for p in self._profiles if first and first.name in p)
            self._batch = max(DEFAULT_BATCH, min(least, default=1))

    def generating(self, max_new_tokens: int | None) -> Predictor:
        """A copy whose texts end after so many tokens."""
        if max_new_tokens is not None and (self._decoder is None or max_new_tokens < 1):
            raise InputError("`max_new_tokens` is a positive number, for a release that generates text.")
        limited = copy(self)
        limited._new_tokens = max_new_tokens
        return limited

    def listed(self, items: Iterable[Any]) -> list[Item]:
        """Refuses one item in place of a list, whose letters or rows would be taken for items."""
        single = not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set)
        if isinstance(items, np.ndarray) and items.dtype.kind not in "UO":
            single = items.ndim < len(self._inputs[0].shape or "?")
        if single:
            raise InputError(
                f"`predict` takes a list of items, and was given one {type(items).__name__}. Write `predict([item])`."
            )
        return [Item(value, f"items[{number}]") for number, value in enumerate(items)]

    def results(self, items: Sequence[Item]) -> Iterator[Any]:
        """One plain JSON value for each item, in order."""
        for start in range(0, len(items), self._batch):
            yield from self._together(items[start : start + self._batch])

    def _together(self, items: Sequence[Item]) -> Iterator[Any]:
        try:
            results = self._decoded([self._opened(item.value) for item in items])
        except InputError as error:
            if len(items) == 1:
                raise InputError(f"{items[0]}: {error}") from error
            # One at a time finds the item to blame. There is none if they only do not fit into one batch.
            for item in items:
                yield from self._together([item])
        else:
            yield from results

    def _opened(self, value: Any) -> Any:
        """Arrays may be named by their file or written as JSON. To a model of text, a file's name is a text."""
        kind = self.processor.preparation.kind
        if kind == "text" or not isinstance(value, str | os.PathLike):
            return value
        if Path(value).suffix.lower() in _ARRAY_FILES:
            return _read_arrays(Path(value))
        if kind != Preparation.kind:
            return value
        try:
            return json.loads(os.fspath(value))
        except ValueError as error:
            listed = ", ".join(map(str, self._inputs))
            raise InputError(
                f"this release takes arrays for {listed}. Give an array, a .npy or .npz file, or JSON."
            ) from error

    def _preparation(self, value: Any) -> Preparation:
        """A release that was validated on arrays also takes such arrays, which need no more preparing."""
        if self.processor.raw:
            return self.processor.preparation
        if isinstance(value, np.ndarray):
            pixels = value.dtype == np.uint8 and self._inputs[0].dtype != "uint8"
            prepared = value.dtype.kind in "fiub" and not pixels
        elif isinstance(value, list | tuple):
            prepared = not any(isinstance(part, str) for part in value)
        else:
            prepared = isinstance(value, Mapping)
        return Preparation() if prepared else self.processor.preparation

    def _decoded(self, values: Sequence[Any]) -> list[Any]:
        found: list[Sample] = []
        for preparation, group in groupby(values, self._preparation):
            for batch in self._batches(preparation, list(group)):
                if batch.extras.get(CUT, np.zeros(0)).any():
                    raise InputError(
                        "it has more tokens than the release's `max_length`. Shorten it, or build with more."
                    )
                extras = batch.extras | padding_extras(batch.feed)
                found += samples(self._outputs(batch.feed), extras, None, feeds.batch_size(batch.feed))
        if len(found) != len(values):
            raise InputError(f"it holds {len(found)} samples. Give each sample as an item of its own.")
        task = self.processor.task
        return [_plain(task.predicted(task.decode(sample))) for sample in found]

    def _batches(self, preparation: Preparation, values: Sequence[Any]) -> list[Batch]:
        try:
            batches = list(preparation.prepare(values, self._inputs))
            if (
                len(batches) == 1
                and not self._decoder
                and (padded := padded_inputs(batches[0].feed, self._inputs, self._profiles))
            ):
                batches = list(preparation.prepare(values, padded))
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"this release takes {preparation.kind}, and cannot use this ({error}).") from error
        return [preparation.conformed(batch, self._inputs, 0) for batch in batches]

    def _generated(self, decoder: Decoder, feed: Feed) -> Feed:
        parts = [
            decoder.generate(part, self._new_tokens)[GENERATED]
            for part, _ in feeds.rebatch(feed, self._inputs, self._profiles)
        ]
        width = max(part.shape[1] for part in parts)
        return {
            GENERATED: np.concatenate([np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=-1) for p in parts])
        }

    def _outputs(self, feed: Feed) -> Feed:
        try:
            if self._decoder is None:
                return self._run(feed)
            return self._generated(self._decoder, feed)
        except InputError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise InputError(f"the engine fails on {shapes}: {error}") from error


def padded_inputs(feed: Feed, inputs: Signature, spans: Sequence[profiles.Profile]) -> Signature | None:
    """For tokens that are too few for the profiles: `inputs` fixed at the next length that one holds.

    None if they fit, or have no mask to hide padding with.
    """
    if not padding_extras(feed) or any(tensor.name not in feed for tensor in inputs):
        return None
    if any(profiles.contains(span, profiles.measured_for(span, feed), any_batch=True) for span in spans):
        return None
    tokens = [tensor for tensor in inputs if tensor.shape and len(tensor.shape) == 2]
    longest = max((feed[tensor.name].shape[1] for tensor in tokens), default=0)
    least = (span[tensor.name]["min"][1] for span in spans for tensor in tokens if tensor.name in span)
    if length := min((size for size in least if size > longest), default=None):
        return [replace(t, shape=(t.shape[0], length)) if t.shape and t in tokens else t for t in inputs]
    return None
