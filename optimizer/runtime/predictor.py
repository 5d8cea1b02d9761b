"""From raw items to results, with a release's own engine and processor."""

import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

from optimizer.runtime import EngineError, Feed, InputError, OptimizeError, Signature, np
from optimizer.runtime.batching import DEFAULT_BATCH, batch_size, rebatch, run_batched
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.generation import GENERATED, GenerationConfig
from optimizer.runtime.generation.decoder import Decoder, join_rows
from optimizer.runtime.preprocess import ITEMS, Batch, Preprocessor, conform, token_mask
from optimizer.runtime.preprocess.text import TRUNCATED, texts_of
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import Profile, contains, narrow_inputs
from optimizer.runtime.tasks import Sample, split_batch, to_plain

_ARRAY_FILES = (".npy", ".npz")
# Libraries raise one type of error for inputs that they cannot compute, and for these faults of their own.
_ENGINE_FAULT = re.compile(
    "failed to allocate|bad_alloc|bad allocation|out of memory|available memory of|(cuda|cudnn|cublas) (failure|error)",
    re.IGNORECASE,
)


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


class Predictor:
    def __init__(
        self,
        processor: Processor,
        run: Callable[[Feed], Feed],
        inputs: Signature,
        profiles: Sequence[Profile] = (),
        generation: GenerationConfig | None = None,
        input_errors: tuple[type[Exception], ...] = (),
        *,
        alone: bool = False,
    ) -> None:
        """`run` is one call of the model, which raises `input_errors` for inputs that it cannot compute.

        With `alone`, no two items share a batch.
        """
        self.processor = processor
        self._profiles = profiles
        self._new_tokens: int | None = None
        self._inputs = narrow_inputs(inputs, profiles)
        self._run = partial(run_batched, run, inputs=inputs, profiles=profiles)
        self._input_errors = input_errors
        self._decoder = Decoder(run, inputs, generation, profiles) if generation else None
        first = next((tensor for tensor in self._inputs if tensor.shape), None)
        if alone:
            self._batch_size = 1
        elif first and first.shape and isinstance(first.shape[0], int):
            self._batch_size = first.shape[0]
        else:
            least = (p[first.name]["min"][0] for p in self._profiles if first and first.name in p)
            self._batch_size = max(DEFAULT_BATCH, min(least, default=1))

    @classmethod
    def of_engine(cls, processor: Processor, engine: Engine, runner: Runner) -> Self:
        described = engine.inputs, engine.profiles, engine.generation
        return cls(processor, runner.run, *described, runner.input_errors, alone=engine.dynamic_int8)

    def with_token_limit(self, max_new_tokens: int | None) -> Self:
        """Return a copy whose texts end after so many tokens."""
        if max_new_tokens is not None and (self._decoder is None or max_new_tokens < 1):
            raise InputError("`max_new_tokens` is a positive number, for a release that generates text.")
        limited = copy(self)
        limited._new_tokens = max_new_tokens
        return limited

    def check_items(self, items: Iterable[Any]) -> list[Item]:
        """Return them with their places. One item in place of a list is refused, since its letters or rows are none."""
        single = not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set)
        if isinstance(items, np.ndarray) and items.dtype.kind not in "UO":
            single = items.ndim < len(self._inputs[0].shape or "?")
        if hasattr(items, "columns"):
            raise InputError("`predict` takes a list of items, not a table. Give one column, or a list of its rows.")
        if single:
            raise InputError(f"`predict` takes a list of items, not a {type(items).__name__}. Write `predict([item])`.")
        return [Item(value, f"items[{number}]") for number, value in enumerate(items)]

    def predict(self, items: Sequence[Item]) -> Iterator[Any]:
        """Yield one plain JSON value for each item, in order."""
        for start in range(0, len(items), self._batch_size):
            yield from self._run_batch(items[start : start + self._batch_size])

    def _run_batch(self, items: Sequence[Item]) -> Iterator[Any]:
        try:
            results = self.decode([self._read_item(item.value) for item in items])
        except InputError as error:
            if len(items) == 1:
                raise InputError(f"{items[0]}: {error}") from error
            # One at a time finds the item to blame. There is none if they only do not fit into one batch.
            for item in items:
                yield from self._run_batch([item])
        else:
            yield from (to_plain(self.processor.task.format_result(result)) for result in results)

    def _read_item(self, value: Any) -> Any:
        """Return the item, with arrays read from the file or JSON that it is. To a model of text, any text is one."""
        kind = self.processor.preprocessor.kind
        if kind == "text" == self._choose_preprocessor(value).kind:
            count, task = len(texts_of(value)), self.processor.task
            if count not in task.text_counts:
                wanted = "a pair of texts, and this is one" if count == 1 else "one text, and this is a pair"
                raise InputError(f"an item of the task `{task.name}` is {wanted}.")
        if kind == "text" or not isinstance(value, str | os.PathLike):
            return value
        if Path(value).suffix.lower() in _ARRAY_FILES:
            return _read_arrays(Path(value))
        if kind != Preprocessor.kind:
            return value
        try:
            return json.loads(os.fspath(value))
        except (ValueError, RecursionError) as error:
            listed = ", ".join(map(str, self._inputs))
            raise InputError(
                f"this release takes arrays for {listed}. Give an array, .npy, .npz or JSON. "
                "For raw items, build it with a data set of them."
            ) from error

    def _choose_preprocessor(self, value: Any) -> Preprocessor:
        """Return the release's, or one that changes nothing for arrays like those that it was validated on."""
        if self.processor.raw:
            return self.processor.preprocessor
        if isinstance(value, np.ndarray):
            pixels = value.dtype == np.uint8 and self._inputs[0].dtype != "uint8"
            prepared = value.dtype.kind in "fiub" and not pixels
        elif isinstance(value, list | tuple):
            prepared = not any(isinstance(part, str) for part in value)
        else:
            prepared = isinstance(value, Mapping)
        return Preprocessor() if prepared else self.processor.preprocessor

    def decode(self, values: Sequence[Any]) -> list[Any]:
        """Return the task's results, not yet formatted, for items that run together."""
        found: list[Sample] = []
        for preprocessor, group in groupby(values, self._choose_preprocessor):
            for batch in self._prepare(preprocessor, list(group)):
                if batch.extras.get(TRUNCATED, np.zeros(0)).any():
                    raise InputError(
                        "it has more tokens than the release's `max_length`. Shorten it, or build with more."
                    )
                extras = batch.extras | token_mask(batch.feed)
                outputs = self._infer_windows(batch.feed) if ITEMS in extras else self._infer(batch.feed)
                found += split_batch(outputs, extras, None, batch_size(batch.feed))
        if len(found) != len(values):
            raise InputError(f"it holds {len(found)} samples. Give each sample as an item of its own.")
        return list(map(self.processor.task.decode, found))

    def _prepare(self, preprocessor: Preprocessor, values: Sequence[Any]) -> list[Batch]:
        try:
            batches = list(preprocessor.prepare(values, self._inputs))
            too_short = (padded_inputs(batch.feed, self._inputs, self._profiles) for batch in batches)
            may_pad = not self._decoder and getattr(preprocessor, "pad", None) != "none"
            if may_pad and (padded := next(filter(None, too_short), None)):
                if len(batches) > 1:
                    return [batch for value in values for batch in self._prepare(preprocessor, [value])]
                batches = list(preprocessor.prepare(values, padded))
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"this release takes {preprocessor.kind}, and cannot use this ({error}).") from error
        return [conform(batch, self._inputs) for batch in batches]

    def _generate(self, decoder: Decoder, feed: Feed) -> Feed:
        feeds = rebatch(feed, self._inputs, self._profiles)
        rows = [row for part, real in feeds for row in decoder.generate(part, self._new_tokens)[GENERATED][:real]]
        return {GENERATED: join_rows(rows)}

    def _infer_windows(self, feed: Feed) -> Feed:
        """Run a batch in parts, since one long text may have hundreds of windows."""
        starts, size = range(0, batch_size(feed), self._batch_size), self._batch_size
        parts = [self._infer({name: array[start : start + size] for name, array in feed.items()}) for start in starts]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]

    def _infer(self, feed: Feed) -> Feed:
        try:
            if self._decoder is None:
                return self._run(feed)
            return self._generate(self._decoder, feed)
        except OptimizeError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            if isinstance(error, self._input_errors) and not _ENGINE_FAULT.search(str(error)):
                raise InputError(f"the engine fails on {shapes}: {error}") from error
            problem = f"the engine failed on {shapes} ({type(error).__name__}: {error})"
            raise EngineError(f"{problem}. Check its memory and its device.") from error


def padded_inputs(feed: Feed, inputs: Signature, spans: Sequence[Profile]) -> Signature | None:
    """Return `inputs` fixed at the next length that a profile holds, for tokens that are too few for any.

    None if they fit, or have no mask to hide padding with.
    """
    if not token_mask(feed) or any(tensor.name not in feed for tensor in inputs):
        return None
    if any(contains(span, feed, any_batch=True) for span in spans):
        return None
    tokens = [tensor for tensor in inputs if tensor.shape and len(tensor.shape) == 2]
    longest = max((feed[tensor.name].shape[1] for tensor in tokens), default=0)
    least = (span[tensor.name]["min"][1] for span in spans for tensor in tokens if tensor.name in span)
    if length := min((size for size in least if size > longest), default=None):
        return [replace(t, shape=(t.shape[0], length)) if t.shape and t in tokens else t for t in inputs]
    return None
