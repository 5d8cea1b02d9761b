"""A folder of audio clips, with transcripts or classes from its `metadata.csv`."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import model_validator

from optimizer.core.options import InputPath, Names
from optimizer.data import tables
from optimizer.data.folders import find_files
from optimizer.data.labels import parse_labels
from optimizer.data.preprocessing import AudioOptions
from optimizer.data.raw import Listing, RawDataSet
from optimizer.frameworks.model_files import ModelFiles

EXTENSIONS = frozenset({".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff", ".aif"})
_METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
_FILE_COLUMNS = ("file_name", "filename", "file", "path", "audio", "audio_filepath")
_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence", "normalized_text")


class Audio(RawDataSet):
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
        found = (path for path in sorted(self.audio.iterdir()) if path.name.lower() in _METADATA_FILES)
        return self.labels or next(found, None)

    def _find_column(self, usual: tuple[str, ...]) -> str | None:
        names = {name.casefold(): name for name in tables.header(self._table)} if self._table else {}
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
        clips = find_files(self.audio, EXTENSIONS)
        if not clips:
            raise self.error(f"there are no clips in {self.audio} ({', '.join(sorted(EXTENSIONS))}).")
        names = {clip: clip.relative_to(self.audio).as_posix() for clip in clips}
        if (path := self._table) is None:
            return Listing(clips, list(names.values()))
        if (column := self.column or self._find_column(_FILE_COLUMNS)) is None:
            raise self.error(f"{path} has no column `file_name`. Give it a header, or name the column with `column`.")
        text = self._transcript_column
        table = tables.read(path, [column], text, self.label, self.group, nested=[self.group])
        # Some tables leave the extension out.
        known = {name.rpartition(".")[0]: clip for clip, name in names.items()}
        known |= {name: clip for clip, name in names.items()}
        files = []
        for line, cell in table.cells(column):
            if (name := cell.strip().replace("\\", "/").removeprefix("./")) not in known:
                raise self.error(f"{path}:{line}: `{cell}` is not a clip in {self.audio}. Correct or remove that row.")
            files.append(known[name])
        return Listing(
            files,
            [names[file] for file in files],
            annotations=(lambda row: {"text": table.columns[text][row]}) if text else None,
            labels=parse_labels(table, self.label, self.classes) if self.label else None,
            groups=table.groups(self.group),
        )

    def files_read(self, folder: Path) -> list[Path]:
        return [*find_files(self.audio, EXTENSIONS), *filter(None, [None if self.labels else self._table])]
