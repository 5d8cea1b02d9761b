"""Runs in the interpreter that has Paddle, so it imports nothing from this project. Any action may abort it.

python paddle_script.py reshape PROGRAM.pdmodel OUT.pdmodel SHAPES_AS_JSON
python paddle_script.py convert PROGRAM WEIGHTS OUT.onnx OPSET
python paddle_script.py infer PROGRAM WEIGHTS OUT.npz IN.npz
"""

import json
import sys
from pathlib import Path


def reshape(program: str, out: str, shapes: str) -> None:
    from paddle.base import core

    description = core.ProgramDesc(Path(program).read_bytes())
    block = description.block(0)
    for name, shape in json.loads(shapes).items():
        if block.has_var(name.encode()):
            block.find_var(name.encode()).set_shape(shape)
    for operator in map(block.op, range(block.op_size())):
        if operator.type() not in ("feed", "fetch"):
            operator.infer_shape(block)
    Path(out).write_bytes(description.serialize_to_string())


def convert(program: str, weights: str, out: str, opset: str) -> None:
    import paddle2onnx

    # Left to its default, this option makes paddle2onnx 2 install packages.
    options = {} if paddle2onnx.__version__.startswith("1.") else {"optimize_tool": None}
    native = paddle2onnx.paddle2onnx_cpp2py_export
    print("supported:", *getattr(native, "get_all_supported_operators_pir", list)(), flush=True)
    paddle2onnx.export(program, weights, out, opset_version=int(opset), verbose=True, **options)
    print(f"\npaddle2onnx {paddle2onnx.__version__}")


def infer(program: str, weights: str, out: str, given: str) -> None:
    import numpy as np
    import paddle
    from paddle import inference

    config = inference.Config(program, weights)
    config.disable_gpu()
    config.disable_mkldnn()
    config.disable_glog_info()
    config.switch_ir_optim(False)
    predictor, feed = inference.create_predictor(config), np.load(given)
    for name in predictor.get_input_names():
        handle = predictor.get_input_handle(name)
        handle.reshape(feed[name].shape)
        handle.copy_from_cpu(feed[name])
    predictor.run()
    np.savez(out, *(predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()))
    print(f"\npaddlepaddle {paddle.__version__}")


if __name__ == "__main__":
    # This file's own folder holds a `paddle.py`.
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    globals()[sys.argv[1]](*sys.argv[2:])
