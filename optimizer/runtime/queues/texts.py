"""The queue of a model that writes text. Requests share its batches whatever their options, and join them midway."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple, cast

from optimizer.runtime import Feed
from optimizer.runtime.generation.continuous import Text, TextBatch, capacity_for, fit_together
from optimizer.runtime.predictor import Call, explain_failure
from optimizer.runtime.predictors.text import TextPredictor
from optimizer.runtime.queues import Entry, RequestQueue, encoded_items

# Batches that cannot become one take turns, up to so many.
_MOST_BATCHES = 4


class Written(NamedTuple):
    text: str
    tokens: int
    # The model ended it, or a stop string did, and not the limit of tokens.
    complete: bool


@dataclass
class _Source:
    """Whose text it is."""

    entry: Entry
    predictor: TextPredictor
    # How many of its characters the caller has.
    sent: int = 0
    # A batch that it was in failed on the prompts.
    suspect: bool = False


class TextQueue(RequestQueue):
    """Each result is `Written`. One thread at a time writes, for as long as there are texts."""

    def __init__(self, predictor: TextPredictor, check: Callable[[Any], None], count: Callable[[int], None]) -> None:
        self._predictor, self._sources = predictor, dict[Text, _Source]()
        self._unstarted: list[Text] = []
        # Each has its seconds so far. The one with the fewest goes next, so a long prompt takes only its share.
        self._batches: dict[TextBatch, float] = {}
        super().__init__(predictor, check, count, streams=1)

    def _take_batch(self) -> list[Entry]:
        room = self._predictor.largest_batch - len(self._sources)
        taken, self._ready = self._ready[:room], self._ready[room:]
        return taken

    def _collate(self, entries: Sequence[Entry]) -> Feed:
        items = encoded_items(entries)
        group = self._predictor.group(items)[0]
        return self._predictor.collate(group._replace(places=list(items)), items).feed

    def _admit(self, entries: list[Entry]) -> None:
        (entry,) = entries
        predictor = cast("TextPredictor", entry.request.stages)
        decoder = predictor.decoder(Call(predictor.runner))
        used = int(decoder.prompt_lengths(self._collate(entries))[0])
        text = Text(decoder, used, decoder.token_limit(used, predictor.max_new_tokens, predictor.usual_tokens))
        self._sources[text] = _Source(entry, predictor)
        self._unstarted.append(text)

    def _next_prompts(self) -> list[Text]:
        """Return the oldest text that has not started, with those that may share its batch, if there is room."""
        sources, chosen = [self._sources[text] for text in self._unstarted], self._unstarted[:1]
        groups = self._predictor.group({place: source.entry.encoded for place, source in enumerate(sources)})
        for place in next(group.places for group in groups if 0 in group.places):
            if place and not sources[0].suspect and fit_together([*chosen, self._unstarted[place]]):
                chosen.append(self._unstarted[place])
        batches = [chosen, *(batch.going for batch in self._batches)]
        tokens = sum(len(texts) * capacity_for(texts) for texts in batches)
        has_room = len(batches) <= _MOST_BATCHES and tokens <= chosen[0].decoder.most_cached
        return chosen if has_room or not self._batches else []

    def _start(self, texts: list[Text]) -> None:
        predictor, sources = self._predictor, self._sources
        self._unstarted = [text for text in self._unstarted if text not in texts]
        call = Call(predictor.runner, lambda: all(source.entry.request.over for source in sources.values()))
        pads = getattr(predictor.processor.preprocessor, "pad", "none") != "none"
        try:
            with explain_failure(predictor.runner, feed := self._collate([sources[text].entry for text in texts])):
                batch = TextBatch(predictor.decoder(call), feed, texts, pads=pads)
            self._batches[batch] = min(self._batches.values(), default=0)
        except Exception as error:
            self._fail(texts, error)

    def _fail(self, texts: list[Text], error: Exception) -> None:
        """Fail the texts of a batch. If it failed on their prompts, each has another try by itself."""
        for text in texts:
            if len(texts) > 1 and not any(each.tokens for each in texts):
                self._sources[text].suspect = True
                self._unstarted.append(text)
            else:
                self._settle(self._sources.pop(text).entry, error)

    def _report(self, text: Text) -> None:
        source, request = self._sources[text], self._sources[text].entry.request
        if text.going and not request.streams_text:
            return
        settled = source.predictor.settled_text(text.tokens, whole=not text.going)
        if request.streams_text and len(settled) > source.sent:
            request.notify((source.entry.place, settled[source.sent :]))
            source.sent = len(settled)
        if not text.going:
            self._settle(self._sources.pop(text).entry, Written(settled, len(text.tokens), text.complete))

    def _advance(self, batch: TextBatch) -> None:
        self._count(len(texts := batch.going))
        try:
            with explain_failure(self._predictor.runner, {}):
                batch.advance()
            for text in texts:
                self._report(text)
        except Exception as error:
            batch.texts = []
            self._fail([text for text in texts if text in self._sources], error)

    def _drop_unwanted(self) -> None:
        for text in [text for text, source in self._sources.items() if source.entry.request.over]:
            text.going = False
            del self._sources[text]
        self._unstarted = [text for text in self._unstarted if text.going]
        for batch in [batch for batch in self._batches if not batch.going]:
            del self._batches[batch]
            batch.close()

    def _merge(self) -> None:
        for batch, other in combinations(self._batches, 2):
            try:
                if batch.going and other.going:
                    batch.absorb(other)
            except Exception as error:
                self._fail(batch.going + other.going, error)
                batch.texts = other.texts = []

    def _run(self, entries: list[Entry]) -> None:
        while entries or self._sources or self._batches:
            for entry in entries:
                self._attempt(self._admit, [entry])
            self._drop_unwanted()
            if self._unstarted and (texts := self._next_prompts()):
                self._start(texts)
            self._merge()
            if going := [batch for batch in self._batches if batch.going]:
                batch, start = min(going, key=self._batches.__getitem__), time.perf_counter()
                self._advance(batch)
                self._batches[batch] += time.perf_counter() - start
            with self._lock:
                if entries := self._take_batch():
                    self._wake()
