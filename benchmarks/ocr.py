"""PP-OCRv4 as `recipes/pp-ocr.yaml` publishes it, beside RapidOCR with the same three models.

    python benchmarks/ocr.py --data DIR --work DIR [pages] [words]

The pages have no true texts. How far the two readings differ is the most by which their error rates could.
"""

import csv
import shutil
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

import jiwer
import measuring
import numpy as np
import rapidocr_onnxruntime
import workloads
import yaml
from contenders import compare, listing, run_rows, start

import optimizer
from optimizer.runtime import polygons

MODELS = Path(rapidocr_onnxruntime.__file__).with_name("models")


def _agreement(release: Path, pages: list[Path], theirs: list[Any]) -> dict[str, Any]:
    with optimizer.load(release) as engine:
        ours = engine.predict(pages)
    same, edits = 0, 0
    for own, other in zip(ours, theirs, strict=True):
        same += (Counter(line["text"] for line in own) & Counter(line[1] for line in other)).total()
        likeness = polygons.ious([np.array(line["polygon"]) for line in own], [np.array(line[0]) for line in other])
        pairs = dict(polygons.pair_up(likeness))
        edits += sum(jiwer.cer(other[b][1], own[a]["text"]) * len(other[b][1]) for a, b in pairs.items())
        edits += sum(len(line["text"]) for row, line in enumerate(own) if row not in pairs)
        edits += sum(len(line[1]) for row, line in enumerate(other) if row not in pairs.values())
    texts = [line[1] for page in theirs for line in page]
    return {"lines": len(texts), "read alike": same / len(texts), "characters that differ": edits / len("".join(texts))}


def pages(given: Namespace) -> None:
    folder, peer = given.data / "paddle/images/pages", rapidocr_onnxruntime.RapidOCR()
    files, options = sorted(folder.iterdir()), ("--set", f"models={MODELS}", "--set", f"pages={folder}")
    goal = Path(shutil.copy(Path(__file__).parents[1] / "recipes/pp-ocr.yaml", given.work))
    exact = {key: value for key, value in yaml.safe_load(goal.read_text()).items() if key != "goal"}
    fp32 = workloads.write_recipe(given.work / "fp32.yaml", **exact, passes=["build"])
    theirs, rows = [peer(path)[0] for path in files], []
    for recipe in (fp32, goal):
        precisions = ", ".join(engine["asked"] for engine in measuring.optimize(recipe, *options)[0]["engines"])
        rows.append({"release": recipe.stem, "stages": precisions} | _agreement(recipe.with_suffix(""), files, theirs))
    measuring.print_table(rows)
    items = listing(given.work / "pages.txt", files, len(files))
    ours = start("the goal's release", "optimize", goal.with_suffix(""), items)
    compare(ours, (start("RapidOCR", "rapidocr", "", items), "1.5"), turns=7, unit=("pages", 1))


def words(given: Namespace) -> None:
    """IIIT 5K's labels are in capitals, whatever the picture shows."""
    data = {name: {"images": given.data / "words" / name} for name in ("calibration", "validation")}
    model, task = next(MODELS.glob("*_rec_*")), {"name": "text-recognition", "ignore_case": True}
    recipe = workloads.write_recipe(
        given.work / "words.yaml", model=model, task=task, data=data, goal={"within": 0.005}
    )
    (engine,) = measuring.optimize(recipe)[0]["engines"]
    folder, peer = data["validation"]["images"], rapidocr_onnxruntime.RapidOCR()
    names, texts = zip(*list(csv.reader((folder / "metadata.csv").read_text().splitlines()))[1:], strict=True)
    read = [peer(folder / name, use_det=False, use_cls=False)[0][0][0].upper() for name in names]
    scores = {"CER": engine["metrics"]["cer"], "FP32's": engine["metrics"]["reference_cer"]}
    measuring.print_table(
        [{"engine": engine["id"]} | scores | {"RapidOCR's": jiwer.cer([t.upper() for t in texts], read)}]
    )


if __name__ == "__main__":
    run_rows(measuring.arguments(__doc__, ["pages", "words"]), globals())
