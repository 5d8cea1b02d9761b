"""The recipes in `recipes/`, each with nothing cached, and ResNet-50's with a `goal` in place of its passes.

    python benchmarks/recipes.py --data DIR --work DIR [RECIPE ...]

`generation.py` runs smollm2-int4, and `ocr.py` pp-ocr. Each release is kept in the work folder.
The exit status is 1 if a recipe failed.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import measuring
import workloads
import yaml

import optimizer
from optimizer.release.reading import read_manifest
from optimizer.release.report import summary

RECIPES = Path(__file__).parents[1] / "recipes"
GOAL = "resnet50-goal"
# Each one's variables, as paths in the data folder.
VARIABLES = {
    "digits": {},
    "minilm": {},
    "minilm-stsb": {"stsb": "stsb"},
    "distilbert-sst2": {"sst2": "sst2"},
    "resnet50": {"images": "imagenet"},
    GOAL: {"images": "imagenet"},
    "vit": {"images": "imagenet"},
    "detr": {"images": "imagenet"},
    "pp-ocrv3-det": {"model": "paddle/ch_PP-OCRv3_det", "pages": "paddle/images/pages"},
    "gpt2-int8": {"text": "wikitext2"},
    "t5-small": {},
    "whisper-tiny": {"clips": "speech"},
}


def _row(name: str, data: Path, work: Path) -> dict[str, Any]:
    recipe = RECIPES / f"{name.removesuffix('-goal')}.yaml"
    if name == GOAL:
        written = yaml.safe_load(recipe.read_text()) | {"passes": None, "goal": {"within": "1%"}}
        recipe = workloads.write_recipe(work / f"{name}.yaml", **written)
    variables = {key: str(data / path) for key, path in VARIABLES[name].items()}
    with tempfile.TemporaryDirectory(dir=work) as cache:
        start = time.perf_counter()
        try:
            optimizer.run(recipe, work / name, variables=variables, cache_dir=cache)
        except optimizer.OptimizeError as error:
            return {"recipe": name, "error": str(error).partition("\n")[0]}
        seconds = time.perf_counter() - start
    manifest = read_manifest(work / name)
    longest = sorted(manifest.steps, key=lambda step: -step.seconds)[:3]
    row = {"recipe": name, "seconds": seconds} | dict(zip(summary.COLUMNS, summary.rows(manifest)[0], strict=True))
    return row | {"longest steps": ", ".join(f"{step.id} {step.seconds:.0f}" for step in longest)}


def main() -> None:
    given = measuring.arguments(__doc__, list(VARIABLES)).parse_args()
    (work := given.work.absolute() / "recipes").mkdir(parents=True, exist_ok=True)
    measuring.print_table(rows := [_row(name, given.data.absolute(), work) for name in given.models])
    sys.exit(any("error" in row for row in rows))


if __name__ == "__main__":
    main()
