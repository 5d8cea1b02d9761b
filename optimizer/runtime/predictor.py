"""The stages of a job, from raw items to results, with a release's own engine and processor."""

import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from optimizer.runtime import EngineError, Feed, InputError, OptimizeError, Signature, np, suggest
from optimizer.runtime.batcher import Batcher, Outcome, Stopped
from optimizer.runtime.batching import batch_size, run_batched
from optimizer.runtime.cpu import cores
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.generation import IDS, PAST, GenerationConfig
from optimizer.runtime.grouping import Group, Grouper
from optimizer.runtime.items import Item, is_array_file, read_arrays
from optimizer.runtime.job import JobSettings
from optimizer.runtime.preprocess import ITEMS, Batch, Encoded, Preprocessor, conform, token_mask
from optimizer.runtime.preprocess.decoders import with_decoder
from optimizer.runtime.preprocess.text_items import TRUNCATED, encoding_field, is_chat, is_question, texts_of
from optimizer.runtime.processor import Processor
from optimizer.runtime.profiles import Profile, narrow_inputs
from optimizer.runtime.tasks import Sample, split_batch

# Libraries raise one type of error for inputs that they cannot compute, and for these faults of their own.
_ENGINE_FAULT = re.compile(
    "failed to allocate|bad_alloc|bad allocation|out of memory|available memory of|(cuda|cudnn|cublas) (failure|error)",
    re.IGNORECASE,
)
# How many batches' worth of texts are sorted together, within these bounds on their number.
_SORTED_BATCHES, _FEWEST_SORTED, _MOST_SORTED = 16, 256, 4096
_FEWEST_IN_A_WINDOW = 16
_TEXTS_A_PART, _FILES_A_PART = 512, 32
_ARRAYS = Preprocessor()
# By whether the model generates, and whether it transcribes.
_KINDS = {
    (True, False): "optimizer.runtime.predictors.text:TextPredictor",
    (True, True): "optimizer.runtime.predictors.whisper:WhisperPredictor",
    (False, True): "optimizer.runtime.predictors.ctc:CtcPredictor",
}
# What each option of a call is for.
_OPTIONS = {
    **dict.fromkeys(("as_arrays", "prompt_name"), "an embedder"),
    "top_k": "a classifier or a release that generates text",
    "timestamps": "speech recognition",
    **dict.fromkeys(("language", "task"), "a speech model that generates, as Whisper does"),
    **dict.fromkeys(("max_new_tokens", "temperature", "top_p", "seed", "stop"), "a release that generates text"),
}


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"`{name}` is {value!r}. Give a whole number from {least}.")
    return int(value)


@contextmanager
def explain_failure(runner: Runner, feed: Feed) -> Iterator[None]:
    """Turn a library's error into one that blames the input or the engine."""
    try:
        yield
    except (OptimizeError, CancelledError):
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items() if PAST not in name)
        shapes = shapes or "a step of the text"
        if isinstance(error, runner.input_errors) and not _ENGINE_FAULT.search(str(error)):
            raise InputError(f"the engine fails on {shapes}: {error}") from error
        problem = f"the engine failed on {shapes} ({type(error).__name__}: {error})"
        raise EngineError(f"{problem}. Check its memory and its device.") from error


class Call(NamedTuple):
    """How one batch reaches the engine."""

    runner: Runner
    stopped: Stopped | None = None

    @classmethod
    def among(cls, runner: Runner, streams: int, stopped: Stopped | None) -> Self:
        """Return the call of a batch that runs beside others, so many in all."""
        return cls((runner.for_streams(streams) if streams > 1 else None) or runner, stopped)

    def check(self) -> None:
        if self.stopped and self.stopped():
            raise CancelledError

    def run(self, feed: Feed) -> Feed:
        self.check()
        return self.runner.run(feed)


@dataclass(frozen=True)
class Predictor:
    processor: Processor
    runner: Runner
    inputs: Signature
    profiles: Sequence[Profile] = ()
    generation: GenerationConfig | None = None
    job: JobSettings = field(default_factory=JobSettings)
    # No two items share a batch.
    alone: bool = False
    # An embedder's results are NumPy's arrays.
    as_arrays: bool = False

    @staticmethod
    def of_model(processor: Processor, runner: Runner, inputs: Signature, **others: Any) -> "Predictor":
        """Return the kind of predictor that the model needs. Those for text and speech are imported only then."""
        generates, speech = others.get("generation"), processor.task.name == "speech-recognition"
        kind = _KINDS.get((bool(generates), speech and processor.preprocessor.kind == "audio"))
        found: Predictor = (resolve_name(kind) if kind else Predictor)(processor, runner, inputs, **others)
        return found

    @staticmethod
    def of_engine(processor: Processor, engine: Engine, runner: Runner, job: JobSettings) -> "Predictor":
        if job.decoder != "pillow":
            inputs = narrow_inputs(engine.inputs, engine.profiles)
            processor = replace(
                processor, preprocessor=with_decoder(processor.preprocessor, job, inputs, engine.gpu_index)
            )
        # On a GPU, streams wait for the device more than they work.
        if job.streams > cores() and not engine.definition.gpu:
            job = replace(job, streams=cores())
        described = {"profiles": engine.profiles, "generation": engine.generation, "alone": engine.dynamic_int8}
        return Predictor.of_model(processor, runner, engine.inputs, job=job, **described)

    def with_options(self, *, batch_size: int | None = None, top_k: Any = ..., **others: Any) -> Self:
        """Return it with a caller's options. `top_k` is None for no limit, and `...` for the release's own."""
        changed, task = self, self.processor.task
        if task.name == "embedding" and others.pop("as_arrays", False):
            changed = replace(changed, as_arrays=True)
        if task.name == "embedding" and (name := others.pop("prompt_name", None)) is not None:
            changed = replace(changed, processor=self.processor.with_prompt(name))
        if top_k is not ... and hasattr(task, "top_k"):
            settings: dict[str, Any] = {"top_k": 2**31 if top_k is None else checked_count("top_k", top_k)}
            changed = replace(changed, processor=replace(self.processor, task=replace(task, **settings)))
        elif top_k is not ...:
            others["top_k"] = top_k
        if unknown := sorted(others.keys() - _OPTIONS.keys()):
            raise InputError(f"`{unknown[0]}` is not an option. {suggest(unknown[0], _OPTIONS)}")
        if name := next((name for name, value in others.items() if value is not None and value is not False), None):
            raise InputError(f"`{name}` is for {_OPTIONS[name]}, and the task is `{task.name}`. Remove it.")
        if batch_size is not None:
            changed = replace(changed, job=replace(self.job, batch_size=checked_count("batch_size", batch_size)))
        return changed

    def predict(self, items: Iterable[Item], *, live: bool = False) -> Generator[Outcome, None, None]:
        """Yield a plain JSON value for each item, or the InputError that it caused, in order."""
        with closing(Batcher(self)) as batcher:
            yield from batcher.map(items, live=live)

    def stream(self, item: Item) -> Generator[str, None, None]:
        """Yield the pieces of one item's text, as they are written."""
        raise InputError(f"`stream` is for a release that writes text, and the task is `{self.processor.task.name}`.")

    @cached_property
    def _inputs(self) -> Signature:
        return narrow_inputs(self.inputs, self.profiles)

    @cached_property
    def _grouper(self) -> Grouper:
        masked = any(encoding_field(tensor) == "attention_mask" for tensor in self._inputs)
        fixed = any(tensor.shape and isinstance(tensor.shape[-1], int) for tensor in self._inputs)
        padded = getattr(self._preprocessor, "pad", "none") != "none"
        job = replace(self.job, batch_size=1) if self.alone else self.job
        extends = masked and padded and not (fixed or self.generation)
        return Grouper(job, self._inputs, self.profiles, extends, generates=bool(self.generation))

    @property
    def threads(self) -> int:
        # A tokenizer has threads of its own, and one more here keeps them busy.
        return min(self.job.threads, 2 if self.processor.preprocessor.kind == "text" else cores())

    @property
    def streams(self) -> int:
        return self.job.streams

    @property
    def largest_batch(self) -> int:
        return self._grouper.limit_for()

    @cached_property
    def window(self) -> int:
        limit = self.largest_batch
        if self.processor.preprocessor.kind != "text":
            return limit * -(-_FEWEST_IN_A_WINDOW // limit)
        if self.generation:
            return 4 * limit
        return min(max(_SORTED_BATCHES * limit, _FEWEST_SORTED), _MOST_SORTED)

    def parts(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        most = _TEXTS_A_PART if self.processor.preprocessor.kind == "text" else _FILES_A_PART
        size = min(-(-len(items) // self.threads), most)
        return [items[start : start + size] for start in range(0, len(items), size)]

    @property
    def _preprocessor(self) -> Preprocessor:
        return self.processor.preprocessor

    def choose_preprocessor(self, value: Any) -> Preprocessor:
        """Return the release's, or one that changes nothing for arrays like those that it was validated on."""
        own = self._preprocessor
        if self.processor.raw or is_chat(value):
            return own
        if isinstance(value, np.ndarray):
            pixels = value.dtype == np.uint8 and self._inputs[0].dtype != "uint8"
            prepared = value.dtype.kind in "fiub" and not pixels
        elif isinstance(value, list | tuple):
            prepared = not any(isinstance(part, str) for part in value)
        else:
            prepared = (
                isinstance(value, Mapping) and not is_question(value) and not value.keys() >= {"raw", "sampling_rate"}
            )
        return _ARRAYS if prepared else own

    def _open(self, value: Any) -> Any:
        """Return the item, with arrays read from the file or JSON that it is. To a model of text, any text is one."""
        if isinstance(value, InputError):
            raise value
        kind, task = self.processor.preprocessor.kind, self.processor.task
        value = bytes(value) if isinstance(value, bytearray | memoryview) else value
        if kind != "text":
            return read_arrays(value, self._inputs) if kind == _ARRAYS.kind or is_array_file(value) else value
        raw = self.choose_preprocessor(value).kind == kind and not is_chat(value)
        if raw and (count := len(texts_of(value))) not in task.text_counts:
            wanted = "a pair of texts, and this is one" if count == 1 else "one text, and this is a pair"
            raise InputError(f"an item of the task `{task.name}` is {wanted}.")
        return value

    def _encode(self, values: Sequence[Any]) -> list[Encoded]:
        found = []
        for preprocessor, own in groupby([self._open(value) for value in values], self.choose_preprocessor):
            try:
                found += preprocessor.read(list(own), self._inputs)
            except (TypeError, ValueError, AttributeError) as error:
                raise InputError(f"this release takes {preprocessor.kind}, and cannot use this ({error}).") from error
        return found

    def read(self, items: Sequence[Item]) -> list[Encoded | InputError]:
        try:
            return list(self._encode([item.value for item in items]))
        except InputError as error:
            if len(items) == 1:
                # Its traceback would keep all that was decoded.
                return [InputError(str(error))]
        # Halving finds the items to blame.
        return self.read(items[: len(items) // 2]) + self.read(items[len(items) // 2 :])

    def count_tokens(self, item: Encoded) -> int:
        return self._preprocessor.count_tokens(item) if item.tokens else 0

    def pieces(self, item: Encoded) -> Iterable[Encoded]:
        """Return what the engine takes for this item, ready for `group` and `collate`."""
        return [item]

    def group(self, items: dict[int, Encoded]) -> list[Group]:
        return self._grouper.group(items)

    def collate(self, group: Group, items: Mapping[int, Encoded]) -> Batch:
        own = [items[place] for place in group.places]
        if all(item.rows == 1 for item in own):
            own += own[-1:] * (self._grouper.padded_size(len(own), group.limit) - len(own))
        preprocessor = _ARRAYS if isinstance(own[0].value, dict) else self._preprocessor
        batch = conform(preprocessor.collate(own, self._inputs, group.length), self._inputs)
        if TRUNCATED in batch.extras and batch.extras[TRUNCATED].any():
            most = batch.feed[IDS].shape[-1]
            raise InputError(f"it has more tokens than the release's `max_length`, {most}. Shorten it, or raise that.")
        if (count := batch_size(batch.feed)) != sum(item.rows for item in own):
            raise InputError(f"it holds {count} samples. Give each sample as an item of its own.")
        return batch

    def infer(self, batch: Batch, group: Group, call: Call) -> list[Sample]:
        """Return the samples of the group's items. One long text may have hundreds of windows, which run in parts."""
        feed, rows = batch.feed, batch_size(batch.feed)
        if ITEMS in batch.extras and rows > group.limit:
            starts = range(0, rows, group.limit)
            parts = [self._outputs({n: a[at : at + group.limit] for n, a in feed.items()}, call) for at in starts]
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        else:
            outputs = self._outputs(feed, call)
        return list(split_batch(outputs, batch.extras | token_mask(feed), None, rows))[: len(group.places)]

    def call_for(self, *, crowded: bool, stopped: Stopped | None = None) -> Call:
        return Call.among(self.runner, self.streams if crowded else 1, stopped)

    def _results(self, group: Group, items: Mapping[int, Encoded], call: Call) -> list[Any]:
        samples, task = self.infer(self.collate(group, items), group, call), self.processor.task
        return list(map(task.decode, samples)) if self.as_arrays else task.results(samples)

    def run(self, group: Group, items: dict[int, Encoded], *, crowded: bool, stopped: Stopped) -> list[Outcome]:
        try:
            return self._results(group, items, self.call_for(crowded=crowded, stopped=stopped))
        except InputError as error:
            if len(group.places) == 1:
                return [InputError(str(error))]
        # One at a time finds the item to blame. There is none if they only do not fit into one batch.
        singles = (self.group({place: items[place]})[0] for place in group.places)
        return [self.run(single, items, crowded=crowded, stopped=stopped)[0] for single in singles]

    def decode(self, values: Sequence[Any], call: Call | None = None) -> list[Any]:
        """Return the task's results, not yet formatted, for items that run together, whatever the padding."""
        items, found = dict(enumerate(self._encode(values))), dict[int, Any]()
        for group in replace(self._grouper, job=replace(self.job, tokens=2**31)).group(items):
            samples = self.infer(self.collate(group, items), group, call or Call(self.runner))
            found |= dict(zip(group.places, map(self.processor.task.decode, samples), strict=True))
        return [found[place] for place in items]

    def _outputs(self, feed: Feed, call: Call) -> Feed:
        with explain_failure(self.runner, feed):
            return run_batched(call.run, feed, self.inputs, self.profiles)
