"""The stages of a job whose items are a graph's inputs, and whose results are its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from optimizer.runtime import Feed, InputError, np
from optimizer.runtime.batcher import Outcome, Stopped
from optimizer.runtime.batching import batch_size, run_batched
from optimizer.runtime.engines import Engine, Runner
from optimizer.runtime.grouping import Group, Grouper
from optimizer.runtime.items import Item
from optimizer.runtime.job import JobSettings
from optimizer.runtime.predictor import Call, explain_failure
from optimizer.runtime.preprocess import Encoded
from optimizer.runtime.profiles import contains, outside


@dataclass(frozen=True)
class TensorStages:
    """An item is a batch already. Those that differ only in their number of rows are joined, if the graph allows it."""

    graph: Engine
    runner: Runner
    job: JobSettings
    threads, window = 1, 256

    @property
    def streams(self) -> int:
        return self.job.streams

    @property
    def batched(self) -> bool:
        return bool(self.graph.stored.get("batched"))

    @cached_property
    def _grouper(self) -> Grouper:
        return Grouper(self.job, self.graph.inputs, self.graph.profiles, extends=False)

    @property
    def most_rows(self) -> int:
        """The largest batch that the profiles allow. A request of more is split."""
        spans = (span for profile in self.graph.profiles for span in profile.values() if not span.get("values"))
        return max((span["max"][0] for span in spans), default=self.job.batch_size)

    def _encode(self, feed: Feed) -> Encoded | InputError:
        if not self.batched:
            fits = not (profiles := self.graph.profiles) or any(contains(profile, feed) for profile in profiles)
            return Encoded(feed, object()) if fits else InputError(f"{outside(feed, profiles)}. Send less.")
        if len(sizes := {len(array) for array in feed.values()}) > 1 or not max(sizes):
            return InputError(
                f"its inputs have {' and '.join(map(str, sorted(sizes)))} rows. Give each the same, from 1."
            )
        form = tuple(feed[tensor.name].shape[1:] for tensor in self.graph.inputs)
        return Encoded(feed, object() if self.graph.dynamic_int8 else form, rows=max(sizes))

    def read(self, items: Sequence[Item]) -> list[Encoded | InputError]:
        return [self._encode(item.value) for item in items]

    def count_tokens(self, item: Encoded) -> int:
        return 0

    def group(self, items: dict[int, Encoded]) -> list[Group]:
        return self._grouper.group(items)

    def run(self, group: Group, items: dict[int, Encoded], *, crowded: bool, stopped: Stopped) -> list[Outcome]:
        feed, *others = feeds = [items[place].value for place in group.places]
        ends = np.cumsum(list(map(batch_size, feeds)))
        if others:
            rows = self._grouper.padded_size(int(ends[-1]), group.limit)
            spare = {name: array[:1].repeat(rows - ends[-1], axis=0) for name, array in feed.items()}
            feed = {name: np.concatenate([each[name] for each in (*feeds, spare)]) for name in feed}
        call = Call.among(self.runner, self.streams if crowded else 1, stopped)
        with explain_failure(self.runner, feed):
            if not self.batched:
                return [call.run(feed)]
            outputs = run_batched(call.run, feed, self.graph.inputs, self.graph.profiles)
        if not others:
            return [outputs]
        return [
            {name: a[start:end] for name, a in outputs.items()} for start, end in zip([0, *ends], ends, strict=False)
        ]
