"""Seeded random inputs, which show that an engine runs and stays close to the model, but not that it is accurate."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from optimizer.core.options import Options
from optimizer.core.tensors import feeds
from optimizer.core.tensors.profiles import Sizes
from optimizer.data.base import DataSet
from optimizer.runtime import Signature, np, suggest
from optimizer.runtime.preprocess import Batch


class RandomOptions(Options):
    samples: int = Field(64, ge=1)
    """How many, rounded up to whole batches."""
    seed: int | None = Field(None, ge=0)
    """In place of the data set's."""
    shapes: dict[str, Sizes] = Field(default_factory=dict)
    """A batch's shape, for inputs whose dynamic axes should not be 64."""
    ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """Uniform values from the first number up to the second, for inputs that the defaults do not suit."""


def _expand_shorthand(value: Any) -> Any:
    if value is True or value is None:
        return {}
    return {"samples": value} if isinstance(value, int | str) else value


class Random(DataSet):
    random: Annotated[
        RandomOptions, BeforeValidator(_expand_shorthand, json_schema_input_type=RandomOptions | int | bool | None)
    ]
    """The number of samples, or a block of options."""

    synthetic: ClassVar[bool] = True
    adapts: ClassVar[bool] = True

    def read(self, inputs: Signature) -> Iterator[Batch]:
        options = self.random
        names = [tensor.name for tensor in inputs]
        if unknown := [name for name in (*options.shapes, *options.ranges) if name not in names]:
            raise self.error(f"the model has no input `{unknown[0]}`. {suggest(unknown[0], names)}")
        given = {t.name: t.accepted for t in inputs if t.accepted is not None and t.admits(t.accepted)} | options.shapes
        size = next((shape[0] for shape in given.values() if shape), self.batch_size_for(inputs))
        shapes = feeds.fill_shapes(inputs, size, 64) | given
        generator = np.random.default_rng(self.seed if options.seed is None else options.seed)
        for _ in range(0, min(options.samples, self.limit or options.samples), size):
            feed = feeds.random_feed(inputs, shapes, generator)
            for name, (low, high) in options.ranges.items():
                feed[name] = np.asarray(generator.uniform(low, high, shapes[name])).astype(feed[name].dtype)
            yield Batch(feed)
