"""Our FP16 conversion beside a plain cast, both computed with real FP16 rounding and overflow.

python benchmarks/half.py --data DIR --work DIR [MODEL ...]
"""

import measuring
import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
from workloads import prepare, write_recipe


def main() -> None:
    given = measuring.arguments(__doc__, ["t5", "gpt2"]).parse_args()
    rows = []
    for name in given.models:
        folder = prepare(name, given.data, given.work)
        data = {
            "calibration": {"npz": "calibration.npz", "limit": 64},
            "validation": {"npz": "validation.npz", "limit": 2},
        }
        passes = ["calibrate", "fp16", "build", measuring.OPEN_GATE]
        manifest, _ = measuring.optimize(
            write_recipe(folder / "half.yaml", model="model.onnx", data=data, passes=passes)
        )
        cast = convert_float_to_float16(onnx.load(folder / "model.onnx"), keep_io_types=True, op_block_list=[])
        onnx.save(cast, folder / "cast.onnx")
        for tool, model in (
            ("optimize", folder / "half" / manifest["engines"][0]["path"]),
            ("cast", folder / "cast.onnx"),
        ):
            found = measuring.scores(measuring.outputs(model, folder, simulate=True), folder)
            rows.append({"model": name, "tool": tool, "fp16_share": measuring.share(model, "fp16")} | found)
    measuring.print_table(rows)


if __name__ == "__main__":
    main()
