"""The job of several `stages`: the first finds things in an image, and the later ones run on their crops."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

from optimizer.runtime import Array, InputError, np
from optimizer.runtime.batcher import Outcome, Stopped
from optimizer.runtime.grouping import Group
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess import Encoded
from optimizer.runtime.preprocess.images import ImagePreprocessor
from optimizer.runtime.tasks import to_plain

# So many of an image's crops are prepared at once.
_CROPS = 64
# One of the things in an image, as `predict` gives it.
Entry = dict[str, Any]


class Stage(NamedTuple):
    name: str
    predictor: Predictor
    # The first stage's classes that it runs on. With none, it runs on all.
    only: Sequence[str] = ()

    def takes(self, entry: Entry) -> bool:
        return not self.only or entry.get("label") in self.only


class _Page(NamedTuple):
    prepared: Any
    pixels: Array


def _run_stage(
    stage: Stage, crops: Sequence[tuple[Entry, Array]], *, crowded: bool, stopped: Stopped | None
) -> list[tuple[Entry, Array]]:
    """Add the stage's result to each entry, and return those that it keeps, with their crops for the next."""
    task, call = stage.predictor.processor.task, stage.predictor.call_for(crowded=crowded, stopped=stopped)
    found: list[tuple[Entry, Array] | None] = [(entry | {stage.name: None}, pixels) for entry, pixels in crops]
    # Crops of like shapes share batches.
    places = [place for place, (entry, _) in enumerate(crops) if stage.takes(entry)]
    places.sort(key=lambda place: crops[place][1].shape[1] / len(crops[place][1]))
    for start in range(0, len(places), _CROPS):
        part = places[start : start + _CROPS]
        try:
            results = stage.predictor.decode([crops[place][1] for place in part], call)
        except InputError as error:
            raise InputError(f"the stage `{stage.name}` fails on a crop: {error}") from error
        for place, result in zip(part, results, strict=True):
            entry, pixels = crops[place]
            own = entry | {stage.name: to_plain(task.format_result(result))}
            found[place] = None if task.rejects(result) else (own, task.corrected(pixels, result))
    return list(filter(None, found))


@dataclass(frozen=True)
class ChainPredictor(Predictor):
    """Its own fields are the first stage's. A stream takes an image through all the stages."""

    later: Sequence[Stage] = ()

    @classmethod
    def of(cls, first: Predictor, later: Sequence[Stage]) -> Self:
        shared = [
            stage._replace(predictor=replace(stage.predictor, job=replace(stage.predictor.job, streams=first.streams)))
            for stage in later
        ]
        return cls(**{each.name: getattr(first, each.name) for each in fields(Predictor)}, later=shared)

    @cached_property
    def _first(self) -> Predictor:
        return Predictor(**{each.name: getattr(self, each.name) for each in fields(Predictor)})

    def with_options(self, *, batch_size: int | None = None, top_k: Any = ..., **others: Any) -> Self:
        ranking = [stage.name for stage in self.later if hasattr(stage.predictor.processor.task, "top_k")]
        first = self._first.with_options(batch_size=batch_size, top_k=... if ranking else top_k, **others)
        later = []
        for stage in self.later:
            own = stage.predictor.with_options(batch_size=batch_size, top_k=top_k if stage.name in ranking else ...)
            later.append(stage._replace(predictor=own))
        return self.of(first, later)

    @cached_property
    def window(self) -> int:
        """An image is kept at its own size until it is cropped, so few are read ahead."""
        return 2 * self.streams

    def _pixels(self, item: Any) -> Array:
        return np.asarray(cast("ImagePreprocessor", self.processor.preprocessor).open(item))

    def _encode(self, values: Sequence[Any]) -> list[Encoded]:
        pages = [self._pixels(self._open(value)) for value in values]
        encoded = zip(super()._encode(pages), pages, strict=True)
        return [item._replace(value=_Page(item.value, pixels)) for item, pixels in encoded]

    def _follow(
        self, pixels: Array, entries: Sequence[Entry], *, crowded: bool = False, stopped: Stopped | None = None
    ) -> list[tuple[Entry, Array]]:
        """Return the first stage's entries with the later ones' results, each with its crop."""
        crops = [(entry, self.processor.task.cut_out(pixels, entry)) for entry in entries]
        for stage in self.later:
            crops = _run_stage(stage, crops, crowded=crowded, stopped=stopped)
        return crops

    def crops(self, item: Any) -> list[tuple[Entry, Array]]:
        """Return an image's entries, each with the crop that one more stage would get."""
        pixels, task = self._pixels(item), self.processor.task
        return self._follow(pixels, to_plain(task.format_result(self._first.decode([pixels])[0])))

    def run(self, group: Group, items: dict[int, Encoded], *, crowded: bool, stopped: Stopped) -> list[Outcome]:
        prepared = {place: items[place]._replace(value=items[place].value.prepared) for place in group.places}
        outcomes = self._first.run(group, prepared, crowded=crowded, stopped=stopped)
        for number, (place, entries) in enumerate(zip(group.places, outcomes, strict=True)):
            if not isinstance(entries, InputError):
                try:
                    found = self._follow(items[place].value.pixels, entries, crowded=crowded, stopped=stopped)
                    outcomes[number] = [entry for entry, _ in found]
                except InputError as error:
                    outcomes[number] = InputError(str(error))
        return outcomes
