"""A folder of audio clips, with transcripts or classes from its `metadata.csv`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from optimizer.data import tables
from optimizer.data.base import GROUPS, NAMES, TRUTH, DataSet
from optimizer.data.listening import Listening
from optimizer.data.preparation import Batch
from optimizer.frameworks.companions import Companions
from optimizer.options import InputPath, Names
from optimizer.storage import digests
from optimizer.system.lazy import np
from optimizer.tensors import feeds
from optimizer.tensors.arrays import Array
from optimizer.tensors.signature import Signature

EXTENSIONS = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"})
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_FILES = ("file_name", "filename", "file", "path", "audio", "audio_filepath")
_TRANSCRIPTS = ("transcription", "transcript", "text", "sentence", "normalized_text")


@dataclass(frozen=True)
class _Listing:
    files: list[Path]
    transcripts: list[str] | None = None
    labels: Array | None = None
    groups: list[str] | None = None


class Audio(DataSet, Listening):
    audio: InputPath
    """The folder of clips, in WAV, FLAC, OGG or MP3, at any rate."""
    labels: InputPath | None = None
    """A table that lists the clips. The default is the folder's `metadata.csv`, if it has one."""
    column: str | None = None
    """The table's column of file names. The default is `file_name`, or the like."""
    target: str | None = None
    """The table's column of transcripts. The default is `transcription`, `text` or the like."""
    label: str | None = None
    """The table's column of class numbers or names, for a classifier."""
    classes: Names = ()
    """The class names, from label 0. The default is those in the model's config."""
    group: str | None = None
    """The table's column that `slices: group` divides the samples by."""

    raw: ClassVar[bool] = True
    adapts: ClassVar[bool] = True

    @model_validator(mode="after")
    def _consistent(self) -> Audio:
        if not self.audio.is_dir():
            raise ValueError(f"{self.audio} is not a folder.")
        if not self._table and (stray := sorted(self.model_fields_set & {"column", "target", "label", "group"})):
            raise ValueError(f"`{stray[0]}` names a column, and there is no `metadata.csv`. Give a table as `labels`.")
        if self.label and self.target:
            raise ValueError("give only one of `label` and `target`.")
        return self

    @property
    def _table(self) -> Path | None:
        found = (path for path in sorted(self.audio.iterdir()) if path.name.lower() in _METADATA)
        return self.labels or next(found, None)

    def _usual_column(self, usual: tuple[str, ...]) -> str | None:
        names = {name.casefold(): name for name in tables.header(self._table)} if self._table else {}
        return next((names[name] for name in usual if name in names), None)

    @property
    def _transcripts(self) -> str | None:
        return None if self.label else self.target or self._usual_column(_TRANSCRIPTS)

    @property
    def labelled(self) -> bool:
        return self.label is not None

    @property
    def annotated(self) -> bool:
        return self._transcripts is not None

    def warnings(self) -> list[str]:
        if self._table and not self.labelled and not self.annotated:
            return [f"no column of {self._table.name} is read as transcripts. Name one with `target`, or with `label`"]
        return []

    def completed(self, model: Companions) -> Self:
        return super().completed(model).revised({"classes": self.classes or model.classes()} if self.label else {})

    def class_names(self) -> list[str]:
        return list(self.classes)

    def _clips(self) -> list[Path]:
        files = (path for path in digests.files_in(self.audio) if path.suffix.lower() in EXTENSIONS)
        return [path for path in files if "__MACOSX" not in path.parts]

    def _listing(self) -> _Listing:
        clips = self._clips()
        if not clips:
            raise self.error(f"there are no clips in {self.audio} ({', '.join(sorted(EXTENSIONS))}).")
        if (path := self._table) is None:
            return _Listing(clips)
        if (column := self.column or self._usual_column(_FILES)) is None:
            raise self.error(f"{path} has no column `file_name`. Give it a header, or name the column with `column`.")
        text, groups = self._transcripts, [self.group] if self.group else []
        table = tables.read(path, [column, *filter(None, [text, self.label]), *groups], nested=groups)
        names = {clip.relative_to(self.audio).as_posix(): clip for clip in clips}
        # Some tables leave the extension out.
        known = {name.rpartition(".")[0]: clip for name, clip in names.items()} | names
        files = []
        for line, cell in zip(table.lines, table.columns[column], strict=True):
            if (name := cell.strip().replace("\\", "/").removeprefix("./")) not in known:
                raise self.error(f"{path}:{line}: `{cell}` is not a clip in {self.audio}. Correct or remove that row.")
            files.append(known[name])
        return _Listing(
            files,
            transcripts=table.columns[text] if text else None,
            labels=table.labels(self.label, {name: n for n, name in enumerate(self.classes)}) if self.label else None,
            groups=[cell.strip() for cell in table.columns[self.group]] if self.group else None,
        )

    def files_read(self, folder: Path) -> list[Path]:
        return [*self._clips(), *filter(None, [None if self.labels else self._table])]

    def some_labels(self, inputs: Signature) -> Array | None:
        return self._listing().labels

    def _described(self, batch: Batch, listing: _Listing, rows: Array) -> Batch:
        extras = {NAMES: np.array([listing.files[row].relative_to(self.audio).as_posix() for row in rows])}
        if listing.groups is not None:
            extras[GROUPS] = np.array([listing.groups[row] for row in rows])
        if listing.transcripts is not None:
            extras[TRUTH] = np.array([json.dumps({"text": listing.transcripts[row]}) for row in rows])
        return Batch(batch.feed, None if listing.labels is None else listing.labels[rows], batch.extras | extras)

    def read(self, inputs: Signature) -> Iterator[Batch]:
        listing = self._listing()
        chosen, size = self.chosen(len(listing.files), listing.labels), self.size_for(inputs)
        for start in range(0, len(chosen), size):
            rows = chosen[start : start + size]
            for batch in self.prepare([listing.files[row] for row in rows], inputs):
                count = feeds.batch_size(batch.feed)
                yield self._described(batch, listing, rows[:count])
                rows = rows[count:]
