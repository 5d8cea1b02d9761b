"""none: the outputs as they are, which only the gates on tensors judge."""

from dataclasses import replace
from typing import Self

from optimizer.runtime import Feed
from optimizer.runtime.tasks import ModelInfo, Names, Sample, Task


class NoTask(Task):
    name = "none"
    has_classes = True

    unbatched: Names = ()
    """Outputs whose first axis is not the batch, even where it is as long. The default is read from the model."""

    def resolve_defaults(self, model: ModelInfo) -> Self:
        model.check_outputs(*self.unbatched)
        batch = next((tensor.shape[0] for tensor in model.inputs if tensor.shape), 1)

        def is_unbatched(rows: int | str) -> bool:
            if isinstance(rows, int):
                return rows not in (1, batch)
            return model.data_dependent and (rows != batch or rows == "?")

        found = tuple(tensor.name for tensor in model.outputs if tensor.shape and is_unbatched(tensor.shape[0]))
        return replace(self, unbatched=self.unbatched or found)

    def decode(self, sample: Sample) -> Feed:
        return {n: sample.whole_output(n) if n in self.unbatched else sample.output(n) for n in sample.outputs}
