"""What every data source offers, and the checks that all their batches go through."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PrivateAttr

from optimizer.core.options import Options, Share
from optimizer.core.tensors import profiles
from optimizer.data import sampling
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime import Array, InputError, Signature, digests
from optimizer.runtime.batching import DEFAULT_BATCH, batch_size
from optimizer.runtime.preprocess import Batch, conform

if TYPE_CHECKING:
    from optimizer.core.options.implied import Implied

# In a warning, what follows this names a sample, and so is left out of a release.
EXAMPLE = ". One is "


class DataSet(Options):
    batch_size: int | None = Field(None, ge=1)
    """Samples in a batch. The default is the model's fixed batch, or else 8."""
    limit: int | None = Field(None, ge=1)
    """Use only this many samples, or as near to that as keeps queries and groups whole."""
    part: tuple[Share, Share] | None = None
    """Use this stretch of a seeded shuffle. `[0, 25%]` and `[25%, 1]` divide one source into two sets, with each
    query or group in one of them."""
    seed: int = Field(0, ge=0)
    """Seeds the choices that `part` and `limit` make, and random data."""

    synthetic: ClassVar[bool] = False
    # Whether its items are images, text or audio, which its preprocessor turns into arrays.
    raw: ClassVar[bool] = False
    # Whether it makes its samples in the shape that the model's input states.
    adapts: ClassVar[bool] = False
    _name: str = PrivateAttr("data")
    _secret_file: bool = PrivateAttr(False)
    _stored: Path | None = PrivateAttr(None)

    def named(self, name: str) -> Self:
        self._name = name
        return self

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"data.{self._name}: {str(error).removeprefix(f'data.{self._name}: ')}") from error

    def error(self, message: str) -> InputError:
        return InputError(f"data.{self._name}: {message}")

    @property
    def packages(self) -> tuple[str, ...]:
        """The distributions whose versions the samples depend on."""
        return ()

    def with_model_defaults(self, model: ModelFiles) -> Self:
        """Return a copy with what the recipe left out filled in from the files that come with the model."""
        return self

    def for_task(self, name: str) -> Self:
        """Return a copy that reads its labels as the task that the recipe names needs them."""
        return self

    def hide_file_name(self) -> None:
        """Keep its file's name out of its samples' names, which are stored and published."""
        self._secret_file = True

    def title(self, file: Path) -> str:
        """Return what its samples' names call the `file` that they come from."""
        return self._name if self._secret_file else file.name

    def read(self, inputs: Signature) -> Iterator[Batch]:
        """Yield the source's batches, unchecked."""
        raise NotImplementedError

    def files_read(self, folder: Path) -> list[Path]:
        """Return the files that it reads in a folder that its options name. Its digest covers these and no others."""
        return digests.files_in(folder)

    def warnings(self) -> list[str]:
        """Return what the user may not expect of how it is read, such as labels that go unused."""
        return []

    @property
    def annotated(self) -> bool:
        """Whether its batches have `ANNOTATIONS`."""
        return False

    def annotation_keys(self) -> set[str]:
        """Return the keys of a sample's annotations, which say what kind they are."""
        return set()

    @property
    def grouped(self) -> bool:
        """Whether its batches have `GROUPS`."""
        return getattr(self, "group", None) is not None

    @property
    def paired(self) -> bool:
        """Whether each input is made of two texts."""
        return False

    def class_names(self) -> list[str]:
        """Return the class names from label 0, where the data names them all."""
        return list(getattr(self, "classes", ()))

    def categories(self) -> dict[int, str]:
        """Return the names of its boxes' classes, by their ids. Empty if those are the model's own numbers."""
        return {}

    def some_labels(self, inputs: Signature) -> Array | None:
        """Return enough of its labels to show what form they have."""
        return next(self.batches(inputs)).labels if self.labelled else None

    def outline(self) -> list[dict[str, Any]]:
        """Return the inputs that the data implies, for exporting a model that gives no example. A name may be empty."""
        return []

    def staging(self) -> Implied | None:
        """Return a step that must write the samples to a file first. `stored_in` then says where."""
        return None

    def stored_in(self, folder: Path) -> Self:
        copy = self.model_copy()
        copy._stored = folder
        return copy

    @property
    def labelled(self) -> bool:
        """Whether its batches have labels."""
        return getattr(self, "label", None) is not None

    @property
    def fixed_batches(self) -> bool:
        """Whether the user chose the batch size, so that it is not to be split to fit a profile."""
        return self.batch_size is not None

    def batch_size_for(self, inputs: Signature) -> int:
        first = next((tensor.shape[0] for tensor in inputs if tensor.shape), None)
        return first if isinstance(first, int) else self.batch_size or DEFAULT_BATCH

    def batches(self, inputs: Signature) -> Iterator[Batch]:
        """Yield batches with exactly the model's inputs, in its types, and all finite."""
        start = 0
        for batch in self.read(inputs):
            with self._prefix_errors():
                checked = conform(batch, inputs, start)
            yield checked
            start += batch_size(checked.feed)
        if not start:
            raise self.error("there are no samples in it.")

    def batch_shapes(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        """Yield each batch's input shapes, which a profile must cover."""
        return (profiles.measure(batch.feed, inputs) for batch in self.batches(inputs))

    def spanned_shapes(self, inputs: Signature) -> Iterator[Mapping[str, Sequence[int]]]:
        """Yield those, and any others that an inferred profile must cover for items that are not in the data."""
        return self.batch_shapes(inputs)

    def choose_rows(
        self, count: int, labels: Array | None = None, groups: Sequence[str] | None = None, queries: Array | None = None
    ) -> Array:
        """Return the indices that `part` and `limit` keep, of `count` samples."""
        with self._prefix_errors():
            return sampling.choose_rows(count, self.part, self.limit, self.seed, labels, groups, queries)
