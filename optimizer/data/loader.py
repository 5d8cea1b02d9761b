"""A Python function that yields batches. It runs in a step of its own, and every reader gets the same samples."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from optimizer.core.options import InputPath, Paths, usercode
from optimizer.core.options.implied import Implied
from optimizer.core.tensors import arrays
from optimizer.data.base import DataSet
from optimizer.runtime import InputError, Signature, np, suggest
from optimizer.runtime.batching import batch_size
from optimizer.runtime.preprocess import GROUPS, Batch

SAMPLES = "samples.arrays"


class Loader(DataSet):
    loader: InputPath
    """`file.py:function`, which returns an iterable of name-to-array dicts. The function defaults to `load_data`."""
    function: str = "load_data"
    """Its name, if `loader` is only the file."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the function."""
    label: str | None = None
    """The key that holds the labels."""
    group: str | None = None
    """The key that `slices: group` divides the samples by."""
    files: Paths = ()
    """More files or folders that the samples depend on, the modules that the function imports among them."""
    cache: bool = False
    """Promise that the samples depend only on `loader`, `args` and `files`, so that it need not run every time."""

    @model_validator(mode="before")
    @classmethod
    def _split_function_name(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("loader"), str):
            path, function = usercode.split(value["loader"], value.get("function", "load_data"))
            return value | {"loader": path, "function": function}
        return value

    @model_validator(mode="after")
    def _check_function(self) -> Self:
        if self.part is not None:
            raise ValueError("`part` cannot divide a loader's samples. Pass the function `args` that do.")
        try:
            usercode.check(self.loader, self.function)
        except InputError as error:
            raise ValueError(str(error)) from error
        return self

    @property
    def fixed_batches(self) -> bool:
        return True

    def staging(self) -> Implied:
        return Implied("load", self)

    def stage(self, folder: Path, recipe_folder: Path) -> None:
        """Run the function and write its batches in `folder`."""
        where = f"{self.loader.name}:{self.function}"
        count = 0
        calling = usercode.calling(self.loader, self.function, recipe_folder, self.args)
        with arrays.writing(folder / SAMPLES) as write, calling as result:
            if isinstance(result, Mapping) or not hasattr(result, "__iter__"):
                raise self.error(f"{where} returned a {type(result).__name__}. Yield one name-to-array dict a batch.")
            for item in result:
                if not isinstance(item, Mapping):
                    raise self.error(f"{where} gave a {type(item).__name__}. Yield one name-to-array dict a batch.")
                batch = {str(name): np.asarray(value) for name, value in item.items()}
                size = batch_size(batch)
                keep = size if self.limit is None else min(size, self.limit - count)
                write({name: array[:keep] if array.shape[:1] == (size,) else array for name, array in batch.items()})
                count += keep
                if count == self.limit:
                    break

    def read(self, inputs: Signature) -> Iterator[Batch]:
        assert self._stored is not None
        for feed in arrays.read(self._stored / SAMPLES):
            for role, name in (("labels", self.label), ("groups", self.group)):
                if name is not None and name not in feed:
                    raise self.error(f"{self.loader.name} gave no `{name}` for {role}. {suggest(name, feed)}")
            size = batch_size({t.name: feed[t.name] for t in inputs if t.name in feed})
            step = self.batch_size or size or 1
            for start in range(0, size, step):
                part = {n: a[start : start + step] if a.shape[:1] == (size,) else a for n, a in feed.items()}
                extras = {GROUPS: np.atleast_1d(part[self.group]).astype(str)} if self.group else {}
                yield Batch(part, None if self.label is None else np.atleast_1d(part[self.label]), extras)
