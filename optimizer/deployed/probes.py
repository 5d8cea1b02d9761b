"""What is sent to a server with nothing but the release at hand: its samples, and raw items."""

import os
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from optimizer.backends.engine import BuiltEngine
from optimizer.core.tensors import arrays
from optimizer.core.tensors.comparison import distance
from optimizer.deployed.client import Client
from optimizer.deployed.results import ResultComparer
from optimizer.evaluation.verdicts import Gate, Verdict
from optimizer.release.manifest import EngineEntry, LaterStage
from optimizer.release.reading import published_engine
from optimizer.release.replay import replay_limit
from optimizer.runtime import Feed, InputError, np
from optimizer.runtime.batching import batch_size
from optimizer.runtime.engines import Runner, cuda
from optimizer.runtime.generation import TOKEN_LOGPROBS, TOP_LOGPROBS
from optimizer.runtime.items import Item
from optimizer.runtime.job import JobSettings
from optimizer.runtime.made_up_items import made_up_items
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.predictors.chain import ChainPredictor, Stage
from optimizer.runtime.preprocess import decoders
from optimizer.runtime.preprocess.text_items import is_chat, texts_of
from optimizer.runtime.processor import Processor
from optimizer.runtime.served_runner import ModelError
from optimizer.runtime.triton_layout import RAW

# How many requests are under way at once, and how often the samples are sent that way.
_CLIENTS, _ROUNDS = 16, 4
_MADE_UP_ITEMS = 64
# Each step of a text sends its whole cache both ways.
_GENERATED_ITEMS, _COMPARED_CHARACTERS, _WRITTEN_TOKENS = 8, 32, 48


def _concurrently(call: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
    pool = ThreadPoolExecutor(_CLIENTS)
    try:
        return list(pool.map(call, values))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _brief(value: Any) -> str:
    return f"an error ({value})" if isinstance(value, InputError) else reprlib.repr(value)


@dataclass(frozen=True)
class Deployment:
    """An engine of the release in `folder`, which a server should hold under `name`."""

    folder: Path
    entry: EngineEntry
    client: Client
    name: str
    # The engines that run on its crops.
    later: Sequence[tuple[LaterStage, "Deployment"]] = ()

    @cached_property
    def engine(self) -> BuiltEngine:
        return published_engine(self.folder, self.entry)

    @cached_property
    def runner(self) -> Runner:
        return self.client.runner(self.engine, self.name)

    def _in_concurrent_batches(self, feed: Feed) -> list[Feed]:
        """Return the outputs of each round. Each row is a request, where no row's outputs depend on another's."""
        run = self.engine.batched_runner(self.runner)
        if self.engine.generation:
            return _concurrently(run, [feed] * 2)
        if not (self.entry.batched and any(gate.name == "neighbour_error" for gate in self.entry.gates)):
            return _concurrently(run, [feed] * _CLIENTS)
        rows = [{name: array[row : row + 1] for name, array in feed.items()} for row in range(batch_size(feed))]
        found = _concurrently(run, rows * _ROUNDS)
        rounds = (found[start : start + len(rows)] for start in range(0, len(found), len(rows)))
        return [{name: np.concatenate([row[name] for row in own]) for name in own[0]} for own in rounds]

    def _comparable(self, outputs: Feed) -> Feed:
        """Of a generated text, return the chances up to its first new token.

        Through a server, its steps take other kernels than `predict`'s, and after one tie the rest would differ.
        """
        if not self.engine.generation:
            return outputs
        given = outputs[TOKEN_LOGPROBS]
        return {TOKEN_LOGPROBS: given, TOP_LOGPROBS: outputs[TOP_LOGPROBS][:, : given.shape[1] + 1]}

    def replay(self) -> Verdict:
        """Judge the stored samples as `verify --run` does."""
        if not self.entry.samples:
            return Verdict(
                [], caveats=["the release stores no samples, so only --recipe can judge the server's engine"]
            )
        feed, wanted, *stated = arrays.read(self.folder / self.entry.samples)
        limit, gates = replay_limit(self.entry, stated), []
        ways = {
            "replay": ("alone", [self.engine.batched_runner(self.runner)(feed)]),
            "concurrent_replay": ("in concurrent batches", self._in_concurrent_batches(feed)),
        }
        for name, (way, outputs) in ways.items():
            error = max(distance(self._comparable(wanted), self._comparable(got)) for got in outputs)
            failure = (
                f"sent {way}, its samples' outputs differ from the validated ones by {error:.3g}; the limit is "
                f"{limit:g}. The server holds another engine, or computes otherwise than {self.entry.runtime}."
            )
            gates.append(Gate(name, error, "max", limit, failure))
        return Verdict(gates)

    @cached_property
    def processor(self) -> Processor | None:
        return Processor.load(self.folder / self.entry.task) if self.entry.task else None

    @property
    def decoder(self) -> JobSettings | None:
        """The settings that read a JPEG here as the server does. None if this host cannot. Triton has only Pillow."""
        job = self.entry.job if self.client.releases and self.entry.job else JobSettings()
        usable = not decoders.unavailable(job.decoder) and (job.decoder != "nvjpeg" or cuda.gpus())
        return JobSettings(decoder=job.decoder, max_shrink=job.max_shrink) if usable else None

    def _parts(self, item: Any) -> Sequence[str | bytes]:
        """Return it as a row of Triton's model for raw items, or nothing if it cannot be one."""
        if self.processor and self.processor.preprocessor.kind == "text":
            return () if is_chat(item) else texts_of(item)
        return [Path(item).read_bytes()] if isinstance(item, str | os.PathLike) else [item] * isinstance(item, bytes)

    def _judge_results(self, name: str, what: str, items: Sequence[Any], ours: list[Any], theirs: list[Any]) -> Gate:
        assert self.processor is not None
        task, tolerance = self.processor.task, self.entry.tolerance
        # In FP32 a tie is rare enough to fail on.
        exact = self.entry.asked == "fp32" and not self.entry.tf32
        characters = _COMPARED_CHARACTERS if self.engine.generation else None
        comparer = ResultComparer(getattr(task, "threshold", None), characters, padded=task.name == "none")
        odd = np.flatnonzero(~(np.array(list(map(comparer.distance, ours, theirs))) <= self.entry.replay_limit))
        first, allowed = odd[0] if len(odd) else 0, max(1 - tolerance.decisions, (not exact) / max(len(items), 2))
        shown = f"for {items[first]!r:.80}" if name != "raw_results" and isinstance(items[first], str) else "for one"
        failure = (
            f"`{self.name}{RAW}` gives other results than the release's tokenizer and settings do with the server's "
            f"engine, for {len(odd)} of {len(items)} {what}: {shown}, {_brief(theirs[first])} in place of "
            f"{_brief(ours[first])}. Deploy this release's preprocessing with its engine."
        )
        return Gate(name, len(odd) / len(items), "max", round(allowed, 6), failure)

    def _predictor(self, processor: Processor) -> Predictor:
        """Return the release's job around the server's engine. It writes no more of a text than is compared."""
        predictor = Predictor.of_engine(processor, self.engine, self.runner, self.decoder or JobSettings())
        if self.later:
            stages = [Stage(s.name, own._predictor(own.processor), s.only) for s, own in self.later if own.processor]
            return ChainPredictor.of(predictor, stages)
        if (settings := predictor.generation) and settings.start is None and settings.num_beams == 1:
            most = min(settings.max_new_tokens or _WRITTEN_TOKENS, _WRITTEN_TOKENS)
            settings = settings if settings.max_length else replace(settings, max_new_tokens=most)
        return replace(predictor, generation=settings)

    def raw_results(self, data: Sequence[Any] | None = None) -> Verdict:
        """Hold the server's results against those of the release's processor here, around the server's own engine.

        Made-up items are sent alone and concurrently, and a data set's concurrently.
        """
        takes_crops = self.entry.stage and not self.later
        if not self.processor or self.processor.preprocessor.kind == "arrays" or takes_crops:
            return Verdict([])
        try:
            self.client.describe(self.name + RAW)
        except ModelError:
            return Verdict([], caveats=[f"the server has no `{self.name}{RAW}`, so only its tensors were judged"])
        if data and not self.decoder:
            return Verdict(
                [], caveats=["this host lacks the server's decoder, so only made-up images were sent as files"]
            )
        items = [item for item in data or made_up_items(self.processor, _MADE_UP_ITEMS) if not is_chat(item)]
        items = [item for item in items[: _GENERATED_ITEMS if self.engine.generation else None] if self._parts(item)]
        caveats = []
        if data and len(items) < len(data):
            caveats.append(f"{len(items)} of the {len(data)} samples were sent as raw items")
        if not items:
            return Verdict([], caveats=caveats)
        ours = list(self._predictor(self.processor).predict(Item(item, "here") for item in items))
        if all(isinstance(result, InputError) for result in ours):
            caveats.append(f"`predict` refuses every item that was sent, so they prove little: {ours[0]}")

        def ask(item: Any) -> Any:
            return self.client.predict(self.name + RAW, self._parts(item))

        judge = partial(self._judge_results, items=items, ours=ours)
        if data:
            return Verdict([judge("raw_results", "samples", theirs=_concurrently(ask, items))], caveats=caveats)
        alone = judge("made_up_results", "made-up items", theirs=list(map(ask, items)))
        together = judge("concurrent_results", "made-up items sent at once", theirs=_concurrently(ask, items))
        return Verdict([alone, together] if alone.passed else [alone], caveats=caveats)
