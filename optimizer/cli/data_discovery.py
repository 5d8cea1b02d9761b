"""Works out what kind of data a folder or file holds, and how to divide it into calibration and validation."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from optimizer.cli import table_columns
from optimizer.cli.table_columns import LABELS, Spec
from optimizer.data import beir, conll, corpora, masks, paddle_labels, records
from optimizer.data.annotations import YAML_SUFFIXES, read_yolo_config, yolo_folder
from optimizer.runtime import InputError, digests
from optimizer.runtime.files import read_text
from optimizer.runtime.media import AUDIO
from optimizer.runtime.preprocess import image_files

_ROLES = {"calibration": ("calib", "train"), "validation": ("val", "dev", "test", "eval")}
_TEXTS = (".csv", ".tsv", ".jsonl", ".ndjson", ".txt", *conll.SUFFIXES)
_CLASS_LISTS = ("classes.txt", "labels.txt", "synset.txt", "synsets.txt", "obj.names")
_MASK_FOLDERS = ("masks", "annotations", "labels", "segmentationclass")
_SPLITS: tuple[str, ...] = ("test", "dev", "train")
_CALIBRATION_SAMPLES = 256


@dataclass(frozen=True)
class DiscoveredData:
    sets: dict[str, Spec]
    remarks: list[str]


def _holds(folder: Path, suffixes: frozenset[str] | tuple[str, ...]) -> bool:
    return folder.is_dir() and any(path.suffix.lower() in suffixes for path in digests.files_in(folder))


def _children(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".")) if folder.is_dir() else []


def _find_yolo_config(folder: Path) -> Path | None:
    configs = (path for path in _children(folder) if path.suffix.lower() in YAML_SUFFIXES)
    return next((path for path in configs if re.search("^names *:", read_text(path), re.MULTILINE)), None)


def _find_coco(folder: Path, homes: list[Path]) -> Path | None:
    """Return the COCO JSON that lists this folder's images. One that is named for key points comes last."""
    paths = (path for home in homes for place in (home, home / "annotations") for path in _children(place))
    for path in sorted(paths, key=lambda path: "keypoints" in path.name):
        if path.suffix.lower() == ".json" and '"bbox"' in (text := read_text(path)):
            first = re.search(r'"file_name"\s*:\s*"([^"]+)"', text)
            if first and (folder / first[1]).is_file():
                return path
    return None


def with_keypoints(spec: Spec) -> Spec:
    """Return the data set with the file of key points that COCO keeps beside its `instances`, if there is one."""
    if not (path := spec.get("annotations")) or not path.name.startswith("instances"):
        return spec
    beside = path.parent.glob(f"*keypoints{glob.escape(path.name.removeprefix('instances'))}")
    return spec | {"annotations": min(beside, default=path)}


def _find_paddle_labels(folder: Path, homes: list[Path]) -> Spec:
    """Return the option that names PaddleOCR's file of these images. One named like their folder comes first."""
    files = (path for home in homes for path in _children(home) if path.is_file() and paddle_labels.is_label_file(path))
    names = {path.name for path in digests.files_in(folder)}
    for path in sorted(files, key=lambda path: folder.name not in path.name):
        if Path(read_text(path).split("\t")[0].replace("\\", "/")).name in names:
            return {"annotations" if paddle_labels.has_polygons(path) else "labels": path}
    return {}


def _find_annotations(folder: Path, homes: list[Path]) -> Spec:
    """Return the options that name the boxes or masks of a folder of images."""
    if coco := _find_coco(folder, homes):
        return {"annotations": coco}
    if paddle := _find_paddle_labels(folder, homes):
        return paddle
    labels = Path(yolo_folder(str(folder)))
    stems = {path.stem for path in digests.files_in(folder) if path.suffix.lower() in image_files.EXTENSIONS}
    if labels.is_dir() and any(path.suffix == ".txt" and path.stem in stems for path in digests.files_in(labels)):
        config = next(filter(None, map(_find_yolo_config, homes)), None)
        return {"annotations": labels} | ({"classes": config} if config else {})
    for home in homes:
        for child in (child for child in _children(home) if child.name.lower() in _MASK_FOLDERS):
            if _holds(own := child / folder.name if (child / folder.name).is_dir() else child, image_files.EXTENSIONS):
                return {"masks": own}
    return {"masks": folder} if any(masks.MASK_SUFFIX.sub("", stem) in stems - {stem} for stem in stems) else {}


def _image_spec(home: Path, root: Path, label: str | None) -> Spec:
    inner = (child for child in _children(home) if child.name.lower() in ("images", "jpegimages"))
    folder = next(inner, home)
    homes = list(dict.fromkeys([folder, home, root]))
    annotated = _find_annotations(folder, homes)
    spec: Spec = {"images": folder} | annotated
    for path in (path for each in homes for path in _children(each)):
        if path.name.lower() in _CLASS_LISTS and path not in annotated.values():
            spec.setdefault("classes", path)
        elif path.suffix.lower() in (".csv", ".tsv") and path.parent in (folder, home) and not annotated:
            spec |= table_columns.image_table_spec(path, folder, label)
    return spec


def _npz_spec(path: Path, given: str | None) -> Spec:
    try:
        with np.load(path) as archive:
            names = list(archive)
    except Exception as error:
        raise InputError(f"{path} is not a readable .npz archive ({error}).") from error
    label = table_columns.label_column(path, names, given)
    return {"npz": path} | ({"label": label} if label else {})


def _data_spec(path: Path, root: Path, label: str | None) -> Spec | None:
    if _holds(path, image_files.EXTENSIONS):
        return _image_spec(path, root, label)
    if _holds(path, AUDIO):
        return {"audio": path} | ({"label": label} if label else {})
    if path.is_dir():
        files = [file for file in digests.files_in(path) if file.suffix.lower() == ".npy"]
        return {"npy": path} if len(files) > 2 else None
    if re.match("readme|license|classes|labels|synset|y\\b", path.name.lower()):
        return None
    if corpora.chat_column(path, ()):
        return {"text": path}
    match path.suffix.lower():
        case ".npz":
            return _npz_spec(path, label)
        case ".npy":
            beside = (path.with_name(f"{name}.npy") for name in LABELS)
            return {"npy": path} | next(({"labels": file} for file in beside if file.is_file()), {})
        case ".py":
            return {"loader": path}
        case ".parquet":
            return table_columns.parquet_spec(path, label)
        case ".json" if '"paragraphs"' in read_text(path):
            return {"text": path}
        case ".json" if re.match(records.JSON_ARRAY + r"|\{.*\}\n\{", read_text(path)):
            return table_columns.text_spec(path, label)
        case suffix if suffix in _TEXTS:
            return table_columns.text_spec(path, label)
    return None


def _sets_from_yolo_config(config: Path) -> dict[str, Spec]:
    """Return the sets that a `data.yaml` names. Its paths are often another machine's, or start a folder too low."""
    stated, sets = read_yolo_config(config), {}
    for role, key in (("calibration", "train"), ("validation", "val")):
        parts = Path(str(stated.get(key)).replace("\\", "/")).parts
        homes = (config.parent / str(stated.get("path", "")), config.parent)
        places = (home.joinpath(*parts[start:]) for start in range(len(parts)) for home in homes)
        if folder := next((place for place in places if _holds(place, image_files.EXTENSIONS)), None):
            sets[role] = {"images": folder, "annotations": config}
    return sets


def _sets_from_names(root: Path, label: str | None) -> dict[str, Spec]:
    sets = {}
    children = [*_children(root), *_children(root / "images")]
    for role, prefixes in _ROLES.items():
        patterns = (rf"{prefix}(?:ration|ing|id|idation)?(?![a-z])" for prefix in prefixes)
        named = (child for pattern in patterns for child in children if re.match(pattern, child.name.lower()))
        if spec := next(filter(None, (_data_spec(child, root, label) for child in named)), None):
            sets[role] = spec
    return sets


def _sets_from_beir(folder: Path) -> DiscoveredData:
    """The documents are the same for all, so the queries are what is divided."""
    splits = {path.stem for path in (folder / beir.JUDGEMENTS).glob("*.tsv")}
    spec: Spec = {"beir": folder}
    judged, *others = [name for name in _SPLITS if name in splits] or sorted(splits) or ["test"]
    validation = spec | ({} if judged == "test" else {"split": judged})
    if others:
        calibration = spec | {"split": others[-1], "limit": _CALIBRATION_SAMPLES}
        return DiscoveredData({"calibration": calibration, "validation": validation}, [])
    return _divided(validation, "one set of queries")


def _divided(spec: Spec, what: str) -> DiscoveredData:
    sets = {
        "calibration": spec | {"part": [0, 0.25], "limit": _CALIBRATION_SAMPLES},
        "validation": spec | {"part": [0.25, 1]},
    }
    return DiscoveredData(sets, [f"{what} was found, so a quarter of it calibrates and the rest validates"])


def discover(path: Path, label: str | None) -> DiscoveredData:
    if not path.exists():
        raise InputError(f"--data: {path} does not exist.")
    if (path / beir.CORPUS).is_file() and (path / beir.QUERIES).is_file():
        return _sets_from_beir(path)
    config = path if path.suffix.lower() in YAML_SUFFIXES else _find_yolo_config(path)
    sets = (_sets_from_yolo_config(config) if config else {}) or _sets_from_names(path, label)
    if len(sets) == 2 and sets["calibration"] != sets["validation"]:
        return DiscoveredData(sets | {"calibration": sets["calibration"] | {"limit": _CALIBRATION_SAMPLES}}, [])
    offered = (_data_spec(each, path, label) for each in (path, *_children(path)))
    if (only := next(iter(sets.values()), None) or next(filter(None, offered), None)) is None:
        raise InputError(f"--data: {path} holds no images, audio, arrays, text or Python loader.")
    if "loader" in only:
        remark = "a loader cannot be divided. Add a `calibration` data set for INT8"
        return DiscoveredData({"validation": only}, [remark])
    return _divided(only, "one data set")
