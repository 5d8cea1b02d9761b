"""Works out what kind of data a folder or file holds, and how to divide it into calibration and validation."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from optimizer.data import tables
from optimizer.data.images import EXTENSIONS
from optimizer.errors import InputError
from optimizer.storage import digests
from optimizer.storage.files import read_text

_ROLES = {"calibration": ("calib", "train"), "validation": ("val", "dev", "test", "eval")}
_TEXTS = (".csv", ".tsv", ".jsonl", ".txt")
_LABELS = ("label", "labels", "class", "target", "y", "score")
_CALIBRATION_SAMPLES = 256
Spec = dict[str, Any]


@dataclass(frozen=True)
class Found:
    sets: dict[str, Spec]
    remarks: list[str]


def _images(folder: Path, root: Path) -> Spec | None:
    if not any(path.suffix.lower() in EXTENSIONS for path in digests.files_in(folder)):
        return None
    spec: Spec = {"images": folder}
    for home in (folder, root):
        for path in sorted(p for p in home.iterdir() if p.is_file()):
            name = path.name.lower()
            inside = home == folder
            if name in ("classes.txt", "labels.txt", "synset.txt", "synsets.txt"):
                spec.setdefault("classes", path)
            elif inside and name.endswith(".json") and '"annotations"' in read_text(path):
                spec.setdefault("annotations", path)
            elif inside and name.endswith((".csv", ".tsv")) and len(names := tables.header(path)) > 1:
                label = next((n for n in names if n.lower() in _LABELS), names[1])
                spec |= {"labels": path, "column": next(n for n in names if n != label), "label": label}
    return spec


def _text(path: Path) -> Spec:
    if path.suffix.lower() == ".txt":
        return {"text": path}
    names = tables.header(path)
    label = next((name for name in names if name.lower() in _LABELS), None)
    wordy = [
        name for name in names if re.search("text|sentence|question|premise|hypothesis|query|review", name.lower())
    ]
    if not wordy:
        cells = tables.read(path, names, nested=names).columns
        wordy = [max((name for name in names if name != label), key=lambda name: sum(map(len, cells[name])))]
    return {"text": path, "column": wordy[0] if len(wordy) == 1 else wordy[:2]} | ({"label": label} if label else {})


def _source(path: Path, root: Path) -> Spec | None:
    if path.is_dir():
        return _images(path, root)
    if path.suffix.lower() == ".npz":
        try:
            with np.load(path) as archive:
                return {"npz": path} | next(({"label": n} for n in archive if n.lower() in _LABELS), {})
        except Exception as error:
            raise InputError(f"{path} is not a readable .npz archive ({error}).") from error
    if path.suffix.lower() == ".py":
        return {"loader": path}
    notes = re.match("readme|license|classes|labels|synset", path.name.lower())
    return _text(path) if path.suffix.lower() in _TEXTS and not notes else None


def discover(path: Path) -> Found:
    if not path.exists():
        raise InputError(f"--data: {path} does not exist.")
    children = sorted(p for p in path.iterdir() if not p.name.startswith(".")) if path.is_dir() else []
    sets = {}
    for role, prefixes in _ROLES.items():
        named = (
            child
            for prefix in prefixes
            for child in children
            if re.match(rf"{prefix}(?:ration|ing|id|idation)?(?![a-z])", child.name.lower())
        )
        if spec := next(filter(None, (_source(child, path) for child in named)), None):
            sets[role] = spec
    if len(sets) == 2:
        calibration = {key: value for key, value in sets["calibration"].items() if key != "annotations"}
        return Found(sets | {"calibration": calibration | {"limit": _CALIBRATION_SAMPLES}}, [])
    only = next(iter(sets.values()), None) or next(filter(None, (_source(p, path) for p in (path, *children))), None)
    if only is None:
        raise InputError(f"--data: {path} holds no images, `.npz`, text table or Python loader.")
    if "loader" in only:
        return Found({"validation": only}, ["a loader cannot be divided. Add a `calibration` data set for INT8"])
    remark = "one data set was found, so a quarter of it calibrates and the rest validates"
    halves = {"calibration": only | {"part": [0, 0.25], "limit": _CALIBRATION_SAMPLES}}
    return Found(halves | {"validation": only | {"part": [0.25, 1]}}, [remark])
