"""What an evaluation is to measure. Planning reads this, so it imports nothing that computes."""

from __future__ import annotations

from dataclasses import dataclass

from optimizer.metrics.limits import BOX_METRICS, Metrics
from optimizer.metrics.task import Task
from optimizer.options.usercode import Function


@dataclass(frozen=True)
class Extras:
    """What is measured only on request, because it takes time or memory."""

    # The `rtol` of each `allclose`.
    rtols: tuple[float, ...] = ()
    masks: bool = False
    # The outputs themselves, for `spearman`.
    vectors: bool = False
    # Each decision's lead, for a search.
    leads: bool = False


@dataclass(frozen=True)
class Request:
    """What is to be measured. With no `metrics`, it is all that the default gates read."""

    metrics: Metrics | None = None
    postprocess: Function | None = None
    # For a search, which estimates how many decisions will change on other data.
    leads: bool = False
    task: Task | None = None

    @property
    def scored_by(self) -> Task | None:
        """The task that decodes and scores the outputs. None where the user's `postprocess` does the decoding."""
        return self.task if self.task and self.task.judges and not self.postprocess else None

    @property
    def extras(self) -> Extras:
        if self.metrics is None:
            return Extras(leads=self.leads)
        rtols = tuple(sorted({limit.rtol for limit in self.metrics.allclose}))
        return Extras(rtols, masks=bool(self.metrics.mask_iou), vectors=bool(self.metrics.spearman), leads=self.leads)

    @property
    def boxes(self) -> bool:
        return self.metrics is not None and any(name in BOX_METRICS for name, _ in self.metrics.each())

    @property
    def functions(self) -> list[Function]:
        custom = [limit.function for limit in self.metrics.custom] if self.metrics else []
        return [self.postprocess, *custom] if self.postprocess else custom

    @property
    def inputs(self) -> bool:
        """Whether a function of the user's may ask for the model's inputs."""
        return any(function.may_take("inputs") for function in self.functions)
