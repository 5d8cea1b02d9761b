"""Paddle inference models, through paddle2onnx, with Paddle Inference as the reference."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from calibration.graphs import graph
from optimizer.core.storage import onnx_files
from optimizer.core.tensors import trials
from optimizer.core.tensors.comparison import distance
from optimizer.frameworks import Exported, ExportRequest, SourceRunner, paddle_setup, paddle_weights
from optimizer.frameworks.onnx_file import input_tensors, name_dynamic_axes
from optimizer.frameworks.paddle_setup import PaddleInterpreter
from optimizer.frameworks.sources import paddle_program
from optimizer.runtime import Array, Feed, InputError, SetupError

_SCRIPT = Path(__file__).with_name("paddle_script.py")
# The newest that both converters write.
_OPSET = 17


def _failure_cause(done: subprocess.CompletedProcess[str]) -> str:
    """Return one line on why Paddle or its converter failed, from what it printed."""
    text = re.sub(r"\x1b\[[\d;]*m", "", f"{done.stdout}\n{done.stderr}")
    if missing := re.search(r"No module named '([\w.]+)'", text):
        raise SetupError(f"{done.args[0]} lacks {missing[1]}. Install {' '.join(paddle_setup.PACKAGES)} there.")
    if operators := re.search(r"not supported yet, including(.*?)(?:\[ERROR|$)", text, re.DOTALL):
        return f"it does not support {' '.join(operators[1].split()).strip(', ')}"
    if "unsupported operators" in text and (supported := re.search("^supported: (.+)", text, re.MULTILINE)):
        # It does not say which, but it has printed the program.
        used = set(re.findall(r'= "pd_op\.(\w+?)_?"', text)) - {"data", "feed", "fetch", "full_int_array"}
        return f"it does not support {', '.join(sorted(used - set(supported[1].split()))) or 'some of the operators'}"
    lines = [line.strip() for line in text.split("\n") if re.search(r"Error:|ERROR|what\(\)", line)]
    return lines[-1][:300] if lines else f"it ended with code {done.returncode}"


def _infer(python: PaddleInterpreter, program: Path, weights: Path, feed: Feed) -> tuple[list[Array], str]:
    """Return Paddle Inference's outputs for `feed`, and what it printed."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
        np.savez(inputs, allow_pickle=False, **feed)
        done = python.run(_SCRIPT, "infer", program, weights, outputs, inputs)
        if done.returncode:
            raise InputError(f"Paddle Inference cannot run {program.name} with {weights.name}: {_failure_cause(done)}")
        with np.load(outputs) as stored:
            return list(stored.values()), done.stdout


def _try_convert(
    python: PaddleInterpreter, program: Path, weights: Path, folder: Path, tolerance: float, *, legacy: bool
) -> Exported | str:
    """Return the converted and checked model, or what went wrong. The converter's own silence proves nothing."""
    path = folder / "model.onnx"
    path.unlink(missing_ok=True)
    converted = python.run(_SCRIPT, "convert", program, weights, path, _OPSET, legacy=legacy)
    if converted.returncode or not path.exists():
        return _failure_cause(converted)
    try:
        model = onnx_files.read(path)[0]
    except InputError:
        return _failure_cause(converted)
    trial = trials.find(path, input_tensors(model))
    if trial is None:
        return "it wrote a model that ONNX Runtime cannot run"
    feed, outputs = trial
    try:
        results, printed = _infer(python, program, weights, feed)
    except InputError as refusal:
        raise InputError(f"{refusal}\n  If the weights were cut short, copy them again.") from refusal
    wanted = dict(zip(outputs, results, strict=True))
    if (error := distance(wanted, outputs)) > tolerance:
        return f"its outputs differ from Paddle's by a relative error of {error:.3g}"
    versions = {"framework": printed, "converter": converted.stdout}
    notes = {role: re.findall(r"^paddle\w+ [\w.]+$", text, re.MULTILINE)[-1] for role, text in versions.items()}
    return Exported(_name_axes(graph.normalize(model)), [(feed, wanted)], notes=notes)


def _name_axes(model: ir.Model) -> ir.Model:
    """Name the dynamic axes and infer shapes again, in place: the converter numbers each tensor's batch differently."""
    name_dynamic_axes(model)
    for value in (v for node in model.graph for v in node.outputs if not v.is_graph_output()):
        value.shape = None
    return graph.infer_types(model)


def _find_files(request: ExportRequest) -> tuple[Path, Path]:
    """Return the paths of the program and its weights, having checked that both are whole."""
    assert request.source.path is not None
    program = paddle_program(request.source.path)
    assert program is not None
    candidates = (program.with_suffix(".pdiparams"), *program.parent.glob("*.pdiparams"))
    weights = next(filter(Path.is_file, candidates), None)
    if weights is None:
        raise InputError(f"{program} has no `.pdiparams` beside it. Copy the whole folder.")
    for path in (program, weights):
        onnx_files.refuse_pointer(path)
    paddle_weights.refuse_truncated(weights)
    return program, weights


def _interpreter(request: ExportRequest) -> tuple[PaddleInterpreter, bool]:
    """Return the interpreter that has Paddle, and whether it had to be set up now."""
    assert request.hints is not None
    named = paddle_setup.find_interpreter(request.options.python, request.folder)
    return (named, False) if named else paddle_setup.ensure_interpreter(request.hints)


def _reshape_program(python: PaddleInterpreter, program: Path, request: ExportRequest, folder: Path) -> Path:
    """Return the program with the recipe's input shapes: the converter fits windows to the shapes that it reads."""
    if not request.options.inputs or program.suffix != ".pdmodel":
        return program
    specs = request.options.inputs
    shapes = {name: [size if isinstance(size, int) else -1 for size in spec.shape] for name, spec in specs.items()}
    done = python.run(_SCRIPT, "reshape", program, folder / program.name, json.dumps(shapes))
    # Paddle cannot infer every operator's shapes. The export is checked at the new ones in either case.
    return program if done.returncode else folder / program.name


def load(request: ExportRequest, inputs: Sequence[str]) -> SourceRunner:
    program, weights = _find_files(request)
    python, _ = _interpreter(request)
    return lambda feed: _infer(python, program, weights, {name: feed[name] for name in inputs})[0]


def export(request: ExportRequest) -> Exported:
    program, weights = _find_files(request)
    python, fresh = _interpreter(request)
    warnings = []
    if fresh:
        warnings.append(f"installed {' and '.join(paddle_setup.PACKAGES[:2])} in the cache, for later runs too")
    has_legacy = program.suffix == ".pdmodel" and python.legacy.is_dir()
    problems = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        program = _reshape_program(python, program, request, Path(folder))
        for legacy in (False, True) if has_legacy else (False,):
            result = _try_convert(python, program, weights, Path(folder), request.options.tolerance, legacy=legacy)
            if isinstance(result, Exported):
                return replace(result, warnings=warnings)
            problems.append(f"{paddle_setup.LEGACY.replace('==', ' ') if legacy else 'paddle2onnx'}: {result}")
    way_out = "Check that the files are whole, or replace what is not supported"
    if program.suffix == ".pdmodel" and not python.legacy.is_dir():
        way_out += f". An old model may need: pip install --no-deps --target {python.legacy} {paddle_setup.LEGACY}"
    raise InputError("\n  ".join([f"{program.name} cannot be converted.", *problems, f"{way_out}."]))
