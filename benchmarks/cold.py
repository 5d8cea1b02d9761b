"""The time of `recipes/resnet50.yaml` with nothing cached, and that of a `goal` in place of its passes.

python benchmarks/cold.py --data DIR --work DIR
"""

import tempfile
import time
from pathlib import Path

import measuring
import workloads
import yaml

import optimizer

RECIPE = Path(__file__).parents[1] / "recipes/resnet50.yaml"


def main() -> None:
    given = measuring.arguments(__doc__, []).parse_args()
    plain, rows = yaml.safe_load(RECIPE.read_text()), []
    plain["vars"]["images"] = given.data.absolute() / "imagenet"
    given.work.mkdir(exist_ok=True)
    for name, recipe in (("int8", plain), ("goal", plain | {"passes": None, "goal": {"within": "1%"}})):
        with tempfile.TemporaryDirectory(dir=given.work) as folder:
            path, start = workloads.write_recipe(Path(folder, "recipe.yaml"), **recipe), time.perf_counter()
            manifest = optimizer.run(path, Path(folder, "out"), cache_dir=Path(folder, "cache"))
            seconds = time.perf_counter() - start
        longest = sorted(manifest["steps"], key=lambda step: -step["seconds"])[:5]
        row = {"run": name, "seconds": seconds, "over int8": seconds / rows[0]["seconds"] if rows else 1.0}
        row["engine"] = manifest["engines"][0]["id"]
        rows.append(row | {"longest steps": ", ".join(f"{step['id']} {step['seconds']:.0f}" for step in longest)})
    measuring.print_table(rows)


if __name__ == "__main__":
    main()
