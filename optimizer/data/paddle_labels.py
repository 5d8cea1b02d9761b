"""PaddleOCR's label files: on each line an image, a tab, and its text, its class, or its lines as JSON."""

import json
from pathlib import Path
from typing import Any

from optimizer.data.annotations import TrueBoxes
from optimizer.data.tables import Table
from optimizer.runtime import InputError, np
from optimizer.runtime.files import numbered_lines, read_text
from optimizer.runtime.preprocess.image_files import EXTENSIONS

# The texts of a line that nobody could read.
_UNREADABLE = ("###", "*")


def _first_label(path: Path) -> str:
    """Return what follows the image on the first line. It is empty for any other kind of file."""
    readable = path.is_file() and path.suffix.lower() in (".txt", ".tsv", ".cach", ".list")
    name, _, label = next(numbered_lines(read_text(path) if readable else ""), (0, ""))[1].partition("\t")
    return label if Path(name.rstrip('"] ')).suffix.lower() in EXTENSIONS else ""


def is_label_file(path: Path) -> bool:
    return bool(_first_label(path))


def has_polygons(path: Path) -> bool:
    return "".join(_first_label(path).split()).startswith(("[{", "[]"))


def read_table(path: Path, column: str, label: str) -> Table:
    """Return the images and their labels under these names. Of a list of copies of one image, the first is taken."""
    lines, names, labels = [], [], []
    for number, line in numbered_lines(read_text(path)):
        name, tab, text = line.partition("\t")
        if not tab:
            raise InputError(f"{path}:{number}: there is no tab after the image's name. Put one before its label.")
        lines.append(number)
        names.append(name.split('"')[1] if name.startswith('["') else name)
        labels.append(text)
    return Table(path, lines, {column: names, label: labels}, "\t")


def parse_lines(label: str, place: str) -> TrueBoxes:
    rows, shapes = [], list[dict[str, Any]]()
    try:
        for line in json.loads(label):
            points, text = np.array(line["points"], float), str(line.get("transcription", ""))
            if points.shape[1:] != (2,) or len(points) < 3 or not np.isfinite(points).all():
                raise ValueError(f"the points {line['points']}")
            unreadable = text in _UNREADABLE or bool(line.get("difficult"))
            rows.append([*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist(), 0, int(unreadable)])
            shapes.append({"polygons": [points.ravel().tolist()]} | ({"text": text} if text else {}))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        example = '[{"transcription": "...", "points": [[x, y], ...]}]'
        raise InputError(f"{place}: this is no list like {example} ({error!r}). Correct it.") from error
    return TrueBoxes(rows, shapes=shapes)
