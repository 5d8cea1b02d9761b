"""Decodes an engine's and the reference's outputs as the task does, and keeps each sample's tallies."""

from __future__ import annotations

import heapq
from typing import Any

import numpy as np
from pydantic import Field

from optimizer.data.base import GROUPS, NAMES, TRUTH
from optimizer.metrics.comparison import Column, Measured
from optimizer.metrics.reference import Expected
from optimizer.metrics.task import Sample, Tally, Task, View, samples
from optimizer.tensors.arrays import Feed

MOST_CHANGED = 10


class Changed(Measured):
    index: int
    name: str | None
    change: float
    reference: View
    engine: View


class Scored(Measured):
    """Each list has an entry for each item."""

    engine: list[dict[str, Column]]
    reference: list[dict[str, Column]]
    groups: list[str]
    labelled: bool
    # The most changed comes first.
    changed: list[Changed]
    # It is not stored, and `Evaluation.for_task` gives it back.
    task: Any = Field(None, exclude=True)

    def of_reference(self) -> Scored:
        return self.model_copy(update={"engine": self.reference})


def _arrays(tally: Tally) -> Feed:
    """Copies, since a view would keep its whole batch in memory."""
    return {name: np.array(value) for name, value in tally.items()}


class Scoring:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._engine: list[Feed] = []
        self._reference: list[Feed] = []
        self._groups: list[str] = []
        self._labelled = False
        self._changed: list[tuple[float, int, Changed]] = []

    def add(self, batch: Expected, got: Feed) -> None:
        task = self._task
        self._labelled = batch.labels is not None or TRUTH in batch.extras
        sides = (samples(dict(outputs), batch.extras, batch.labels, batch.size) for outputs in (batch.outputs, got))
        for before, after in zip(*sides, strict=True):
            if len(self._engine) == task.most_tallies:
                return
            wanted, result = task.decode(before), task.decode(after)
            self._reference.append(_arrays(task.tally(wanted, wanted, before)))
            self._engine.append(_arrays(task.tally(result, wanted, after)))
            if GROUPS in batch.extras:
                self._groups.append(str(after.extra(GROUPS)))
            self._keep_if_changed(wanted, result, after)

    def _keep_if_changed(self, wanted: Any, result: Any, sample: Sample) -> None:
        task, index = self._task, len(self._engine) - 1
        change = float(task.change(self._engine[index]))
        full = len(self._changed) == MOST_CHANGED
        if change > (self._changed[0][0] if full else 0):
            name = str(sample.extra(NAMES)) if NAMES in sample.extras else None
            views = {"reference": task.show(wanted, sample), "engine": task.show(result, sample)}
            push = heapq.heapreplace if full else heapq.heappush
            push(self._changed, (change, -index, Changed(index=index, name=name, change=change, **views)))

    def finish(self) -> Scored:
        return Scored(
            engine=self._engine,
            reference=self._reference,
            groups=self._groups,
            labelled=self._labelled,
            changed=[changed for *_, changed in sorted(self._changed, reverse=True)],
            task=self._task,
        )
