"""From raw items to results, with a release's own engine and processor."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from optimizer.data.base import DEFAULT_BATCH
from optimizer.metrics.processor import Processor
from optimizer.metrics.task import samples
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Feed
from optimizer.tensors.signature import Signature


def predict(
    items: Sequence[Any], processor: Processor, inputs: Signature, run: Callable[[Feed], Feed]
) -> Iterator[Any]:
    """One plain JSON value for each item. `run` takes batches of any size."""
    task, preparation = processor.task, processor.preparation
    for start in range(0, len(items), DEFAULT_BATCH):
        for batch in preparation.prepare(items[start : start + DEFAULT_BATCH], inputs):
            feed = preparation.conformed(batch, inputs, start).feed
            for sample in samples(run(feed), batch.extras, None, feeds.batch_size(feed)):
                result = task.predicted(task.decode(sample))
                yield json.loads(json.dumps(result, default=lambda array: array.tolist()))
