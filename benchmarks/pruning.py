"""`prune` beside magnitude pruning: top-1 on all the validation data, and speed over the whole model at batch 8.

python benchmarks/pruning.py --data DIR --work DIR [MODEL ...]
"""

import measuring
from workloads import prepare, write_recipe

WAYS = {
    "2:4": {"pattern": "2:4"},
    "2:4 by magnitude": {"pattern": "2:4", "method": "magnitude"},
    "2:4 within 1.5 points": {"pattern": "2:4", "within": "1.5%"},
    "25% of channels": {"channels": "25%"},
    "25% of channels by magnitude": {"channels": "25%", "method": "magnitude"},
    "50% of channels within 1 point": {"channels": "50%", "within": "1%"},
}
DATA = {"calibration": {"npz": "calibration.npz"}, "validation": {"npz": "validation.npz", "label": "label"}}


def main() -> None:
    given = measuring.arguments(__doc__, ["resnet50", "distilbert"]).parse_args()
    for name in given.models:
        folder, rows, engines = prepare(name, given.data, given.work), [], []
        for number, (way, options) in enumerate({"whole": None, **WAYS}.items()):
            passes = [*(["calibrate", {"prune": options}] if options else []), "build", measuring.OPEN_GATE]
            recipe = write_recipe(folder / f"pruned{number}.yaml", model="model.onnx", data=DATA, passes=passes)
            manifest = measuring.optimize(recipe)[0]
            engine = manifest["engines"][0]
            scores = {key: engine["metrics"][key] for key in ("top1", "agreement")}
            rows.append(
                {"way": way, **scores, "mb": engine["bytes"] / 1e6, "seconds": measuring.seconds(manifest, "prune")}
            )
            engines.append(measuring.engine_of(recipe))
        feed = {key: array for key, array in next(measuring.batches(folder)).items() if key != "label"}
        times = measuring.latencies(engines, feed, 20)
        print(f"\n{name}\n")
        measuring.print_table([row | {"speed": times[0] / own} for row, own in zip(rows, times, strict=True)])


if __name__ == "__main__":
    main()
