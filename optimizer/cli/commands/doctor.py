"""`optimize doctor`"""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from optimizer.cli.terminal import print_json, table
from optimizer.core.system import host, libraries, tools
from optimizer.core.system.targets import DEFAULT_BACKEND
from optimizer.runs import run
from optimizer.runtime import InputError, OptimizeError, SetupError, suggest
from optimizer.runtime.engines import all_backends, cuda
from optimizer.runtime.packages import DISTRIBUTION, installed

_RUNTIME_TOOLS = sorted({tool for runtime in all_backends().values() for tool in runtime.tools})
_PACKAGES = (DISTRIBUTION, "onnx", "onnxsim", *_RUNTIME_TOOLS, "torch", "transformers", "timm")
_NET = """import torch
def build():
    return torch.nn.Conv2d(16, 16, 1), torch.ones(2, 16, 8, 8)
"""


def _write_tiny_recipe(folder: Path) -> Path:
    """Write a recipe and return its path. Its `model` is a variable, to name `net.py` where a target reads no ONNX."""
    import onnx

    text = """<ir_version: 8, opset_import: ["": 17]>
    tiny (float[2, 16, 8, 8] x) => (float[2, 16, 8, 8] y) { [conv] c = Conv(x, w)  [relu] y = Relu(c) }"""
    model = onnx.parser.parse_model(text)
    weights = np.random.default_rng(0).standard_normal((16, 16, 1, 1)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "tiny.onnx")
    # The reference is on the CPU, so that one runtime's trouble is not blamed on another.
    steps = "[{build: {tune: false, tf32: true}}, inspect, {parity: {device: cpu}}]"
    lines = ["vars: {model: tiny.onnx}", "model: ${model}", "data: {validation: {random: 2}}", f"passes: {steps}"]
    (folder / "tiny.yaml").write_text("\n".join(lines))
    (folder / "net.py").write_text(_NET)
    return folder / "tiny.yaml"


def _try_target(target: str, recipe: Path) -> dict[str, Any]:
    variables = {} if all_backends()[target].reads_onnx else {"model": "net.py:build"}
    folder = recipe.parent
    try:
        manifest = run(recipe, folder / target, cache_dir=folder / "cache", target=target, variables=variables)
    except OptimizeError as error:
        lines = [line for line in str(error).split("\n") if "Logs are in" not in line]
        return {"works": False, "detail": " ".join(line.replace(f"target {target} ", "") for line in lines)}
    engine = manifest["engines"][0]
    return {"works": True, "detail": f"ran a tiny model with {engine['runtime']} on {engine['device']}"}


def main(arguments: Namespace) -> None:
    if unknown := [name for name in arguments.target if name not in all_backends()]:
        raise InputError(f"--target: `{unknown[0]}` is not a backend. {suggest(unknown[0], all_backends())}")
    gpus = cuda.gpus()
    found = libraries.find()
    facts = {"CPU": host.cpu(), "GPU": ", ".join(map(str, gpus)) or None}
    facts["driver"] = f"{host.driver_version() or 'unknown'}, for CUDA up to {gpus[0].cuda}" if gpus else None
    facts |= {name: ", ".join(found.get(name, ())) or None for name in ("CUDA", "cuDNN", "TensorRT")}
    facts |= {name: installed(name) for name in ("onnxruntime", "onnxruntime-gpu")}
    facts |= {name: tools.version(name) for name in _PACKAGES if name not in facts}
    problems = libraries.conflicts(found, gpus[0].cuda if gpus else None, libraries.onnxruntime_cuda())
    try:
        tools.require(["onnxruntime"], "optimize")
    except SetupError as error:
        problems.insert(0, str(error))
    # Compiling takes a minute, so those targets are proved only when they are named.
    quick = [name for name, runtime in all_backends().items() if runtime.reads_onnx]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        recipe = _write_tiny_recipe(Path(folder))
        targets = {name: _try_target(name, recipe) for name in arguments.target or quick}
    if arguments.json:
        print_json({"host": facts, "problems": problems, "targets": targets})
    else:
        print(table(("Host", ""), [(name, value or "-") for name, value in facts.items()]), end="\n\n")
        rows = [(name, "yes" if trial["works"] else "no", trial["detail"]) for name, trial in targets.items()]
        print(table(("Target", "Works", ""), rows))
        if problems:
            print("".join(f"\nproblem: {problem}" for problem in problems))
    if broken := [name for name in arguments.target or [DEFAULT_BACKEND] if not targets[name]["works"]]:
        raise SetupError(f"{broken[0]} does not work here: {targets[broken[0]]['detail']}")
