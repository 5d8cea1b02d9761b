"""A folder of audio clips, with transcripts or classes from its `metadata.csv`."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from optimizer.core.options import InputPath, Names
from optimizer.data import tables
from optimizer.data.file_names import FileFinder
from optimizer.data.folders import find_files
from optimizer.data.labels import LabelColumn, parse_labels
from optimizer.data.preprocessing import AudioOptions
from optimizer.data.raw import Listing, RawDataSet
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime.files import numbered_lines, read_text
from optimizer.runtime.media import AUDIO

_FILE_COLUMNS = ("file_name", "filename", "file", "path", "audio", "audio_filepath")
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalized_text")
# LJSpeech's table has bars, no header and no quoting. After a clip come its transcript, and that with numbers in words.
_LJSPEECH = ("file", "text", "raw_text")


class Audio(LabelColumn, RawDataSet):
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

    preprocessing: AudioOptions

    adapts: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if not self.audio.is_dir():
            raise ValueError(f"{self.audio} is not a folder.")
        if not self._table and (stray := sorted(self.model_fields_set & {"column", "target", "label", "group"})):
            raise ValueError(f"`{stray[0]}` names a column, and there is no `metadata.csv`. Give a table as `labels`.")
        if self.label and self.target:
            raise ValueError("give only one of `label` and `target`.")
        return self

    @property
    def _table(self) -> Path | None:
        return self.labels or tables.find_metadata(self.audio)

    @property
    def _is_ljspeech(self) -> bool:
        """Whether the table's first line has a clip before a bar."""
        if self._table is None or self._table.suffix.lower() not in (".csv", ".txt"):
            return False
        name, bar, _ = read_text(self._table).lstrip().partition("\n")[0].partition("|")
        return bool(bar and FileFinder(self.audio, AUDIO).matches(name))

    def _read_table(self, path: Path, *columns: str | None) -> tables.Table:
        if not self._is_ljspeech:
            return tables.read(path, [], *columns, nested=[self.label, self.group])
        if unknown := [name for name in columns if name and name not in _LJSPEECH]:
            raise self.error(f"{path} has no header, and so no column `{unknown[0]}`. It has {', '.join(_LJSPEECH)}.")
        rows = {number: line.split("|") for number, line in numbered_lines(read_text(path))}
        if bare := [number for number, row in rows.items() if len(row) < 2]:
            raise self.error(f"{path}:{bare[0]}: this row has no `|` and transcript. Complete or remove it.")
        files, raw, last = ([row[at] for row in rows.values()] for at in (0, 1, -1))
        # In its place, some have a speaker's number.
        spelt = 2 * len("".join(last)) >= len("".join(raw))
        texts = [words if spelt and words.strip() else plain for plain, words in zip(raw, last, strict=True)]
        return tables.Table(path, list(rows), dict(zip(_LJSPEECH, (files, texts, raw), strict=True)))

    def _find_column(self, usual: tuple[str, ...]) -> str | None:
        header: Sequence[str] = (
            [] if self._table is None else _LJSPEECH if self._is_ljspeech else tables.header(self._table)
        )
        names = {name.casefold(): name for name in header}
        return next((names[name] for name in usual if name in names), None)

    @property
    def _transcript_column(self) -> str | None:
        return None if self.label else self.target or self._find_column(_TRANSCRIPT_COLUMNS)

    @property
    def annotated(self) -> bool:
        return self._transcript_column is not None

    def warnings(self) -> list[str]:
        if self._table and not self.labelled and not self.annotated:
            return [f"no column of {self._table.name} is read as transcripts. Name one with `target`, or with `label`"]
        return []

    def with_model_defaults(self, model: ModelFiles) -> Self:
        data = super().with_model_defaults(model)
        return data.model_copy(update={"classes": self.classes or model.classes()}) if self.label else data

    def listing(self) -> Listing:
        clips = find_files(self.audio, AUDIO)
        if not clips:
            raise self.error(f"there are no clips in {self.audio} ({', '.join(sorted(AUDIO))}).")
        names = {clip: clip.relative_to(self.audio).as_posix() for clip in clips}
        if (path := self._table) is None:
            return Listing(clips, list(names.values()))
        if (column := self.column or self._find_column(_FILE_COLUMNS)) is None:
            raise self.error(f"{path} has no column `file_name`. Give it a header, or name the column with `column`.")
        text = self._transcript_column
        table, finder = self._read_table(path, column, text, self.label, self.group), FileFinder(self.audio, AUDIO)
        with self._prefix_errors():
            files = [finder.find(cell, f"{path}:{line}") for line, cell in table.cells(column)]
        if others := [(line, file) for line, file in zip(table.lines, files, strict=True) if file not in names]:
            raise self.error(f"{path}:{others[0][0]}: {others[0][1].name} is not a clip. Correct or remove that row.")
        return Listing(
            files,
            [names[file] for file in files],
            annotations=(lambda row: {"text": table.columns[text][row]}) if text else None,
            labels=parse_labels(table, self.label, self.classes, self.labels_are) if self.label else None,
            groups=table.groups(self.group),
        )

    def files_read(self, folder: Path) -> list[Path]:
        return [*find_files(self.audio, AUDIO), *filter(None, [None if self.labels else self._table])]
