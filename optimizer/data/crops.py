"""The data of a later one of `stages`: what the earlier ones cut out of another data set's images."""

import json
from pathlib import Path
from typing import Any, Self, cast

from pydantic import PrivateAttr

from optimizer.core.options import Options
from optimizer.core.options.implied import Implied
from optimizer.data.images import Images
from optimizer.data.preprocessing import ImageOptions
from optimizer.data.raw import RawDataSet
from optimizer.frameworks.model_files import ModelFiles
from optimizer.runtime.files import META

CROPS = "crops"
# In that step's output: the crops, a table of them if they have labels, and the earlier stages' result for each image.
FOLDER, TEXTS, CLASSES, RESULTS = "crops", "texts.jsonl", "classes.jsonl", "results.jsonl"
# A later stage's own steps read so many crops at most. The gate on all the stages reads every one.
_MOST_CROPS = 256


class CropsOptions(Options):
    # The data set of the whole images.
    data: str


class CutOut(Images):
    """Crops that have been written."""


class Lines(CutOut):
    """Crops that are lines of text."""


class Crops(Images):
    """It stands for a folder of crops until the step `crops` has written one. `images` is the whole images' folder."""

    _whole_name: str = PrivateAttr()
    _has_truth: bool = PrivateAttr()

    @classmethod
    def of(cls, whole: Images, name: str, preprocessing: ImageOptions) -> Self:
        given: dict[str, Any] = {"images": whole.images, "limit": _MOST_CROPS, "seed": whole.seed}
        crops = cast("Self", cls.model_construct(preprocessing=preprocessing, **given))
        crops._whole_name, crops._has_truth = name, whole.annotated and name != "calibration"
        return crops

    def with_model_defaults(self, model: ModelFiles) -> Self:
        return RawDataSet.with_model_defaults(self, model)

    def for_task(self, name: str) -> Self:
        return self

    @property
    def annotated(self) -> bool:
        return self._has_truth

    @property
    def labelled(self) -> bool:
        return self._has_truth

    def class_names(self) -> list[str]:
        return []

    def warnings(self) -> list[str]:
        return []

    def staging(self) -> Implied:
        return Implied(CROPS, CropsOptions(data=self._whole_name))

    def stored_in(self, folder: Path) -> Images:  # type: ignore[override]
        given: dict[str, Any] = {key: getattr(self, key) for key in ("preprocessing", "limit", "seed")}
        meta = json.loads((folder / META).read_bytes())
        given["classes"] = {name: number for number, name in enumerate(meta["classes"])} or None
        if (folder / TEXTS).exists():
            given |= {"labels": folder / TEXTS, "target": "text"}
        elif (folder / CLASSES).exists():
            given |= {"labels": folder / CLASSES, "labels_are": "names"}
        kind = Lines if meta["lines"] else CutOut
        return kind.model_construct(images=folder / FOLDER, **given).named(self._name)
