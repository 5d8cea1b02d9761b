"""`optimize init`: a first recipe for a model. It exports the model, which the first run then finds in the cache."""

from __future__ import annotations

import json
import os
import re
import sys
import textwrap
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from optimizer.api import MODEL, Artifact
from optimizer.cli.discovery import Found, Spec, discover
from optimizer.cli.terminal import progress
from optimizer.errors import InputError
from optimizer.frameworks.companions import Companions
from optimizer.metrics import boxes
from optimizer.options import usercode
from optimizer.pipeline.planning.dag import plan_steps
from optimizer.pipeline.scheduler import Listener
from optimizer.recipe.parse import read_recipe
from optimizer.runs import partial_run
from optimizer.storage.files import write_text
from optimizer.system.targets import Target

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def _relative(path: Path, home: Path) -> str:
    try:
        return Path(os.path.relpath(path, home)).as_posix()
    except ValueError:
        return path.absolute().as_posix()


def _yaml_value(value: Any, home: Path) -> str:
    value = _relative(value, home) if isinstance(value, Path) else value
    if isinstance(value, str):
        value = value.replace("${", "$${")
        if re.fullmatch(r"(\.\./|[A-Za-z_])[\w./@:-]*\w", value) and not re.fullmatch(
            "(?i)yes|no|on|off|true|false|null", value
        ):
            return str(value)
    return json.dumps(value, ensure_ascii=False)


def _data_lines(sets: Mapping[str, Spec], home: Path) -> Iterator[str]:
    yield "data:"
    for name, spec in sets.items():
        yield f"  {name}:"
        yield from (f"    {key}: {_yaml_value(value, home)}" for key, value in spec.items())


def _random(model: Artifact) -> Found:
    from optimizer.tensors import trials

    trial = trials.find(model.folder / MODEL, model.inputs, model.model.example)
    options: dict[str, Any] = {"samples": 32}
    if trial and (dynamic := [tensor.name for tensor in model.inputs if tensor.dynamic]):
        options["shapes"] = {name: list(trial[0][name].shape) for name in dynamic}
    remark = (
        "with random inputs, parity shows only that the engine computes what the model does. Real data "
        "(`optimize init --data DIR`) would add INT8, an FP16 that knows what overflows, and accuracy on your labels"
    )
    return Found({"validation": {"random": options}}, [remark])


def _with_guesses(found: Found, model: Artifact, companions: Companions) -> Found:
    """With what the model does not say of its images guessed, and pairs read as the model needs them."""
    extra: Spec = {}
    first = next(iter(found.sets.values()))
    remarks = list(found.remarks)
    if "images" in first and not companions.preprocessing() and len(shape := model.inputs[0].shape or ()) == 4:
        if any(isinstance(size, str) for size in shape[1:]):
            extra |= {"max_side": 640, "multiple_of": 32}
        if 3 in (shape[1], shape[3]) and model.inputs[0].dtype.startswith("float"):
            extra |= _IMAGENET
        remarks += ["the model does not say how its images are prepared, so this is a guess. Check it"]
    if isinstance(first.get("column"), list) and model.model.output_names[0] == "embedding":
        extra["pairs"] = "separate"
    return Found({name: spec | extra for name, spec in found.sets.items()}, remarks)


def _passes(targets: Sequence[Target], found: Found, model: Artifact) -> Iterator[str]:
    calibrated = "calibration" in found.sets
    validation = found.sets["validation"]
    usable = [p for p in targets[0].runtime.precisions if calibrated or p != "int8"]
    yield from ("passes:", "  - export", "  - simplify")
    yield "  - shapes            # spans the data; or write `profiles: [{NAME: {min: .., opt: .., max: ..}}]`"
    if calibrated:
        yield "  - calibrate"
    if usable[:1] == ["int8"]:
        yield "  - int8              # if parity fails: `int8: {budget: {agreement: {min: 0.99}}}`"
    elif usable:
        yield f"  - {usable[0]}"
    yield from ("  - build", "  - inspect")
    if validation.get("pairs") and "label" in validation:
        yield "  - parity: {metrics: {spearman: {max_drop: 0.01}, cosine: {min: 0.98}}}"
    elif "images" in validation and boxes.readable(model.model.output_names):
        extra = ", map: {max_drop: 0.01}" if "annotations" in validation else ""
        yield f"  - parity: {{metrics: {{box_agreement: {{min: 0.95}}{extra}}}}}"
    else:
        yield "  - parity            # the defaults for the precision; or `metrics: {top1: {max_drop: 1%}}`"
    yield "  - benchmark" if usable else "  - benchmark: {baseline: false}"


def _compose(arguments: Namespace, listener: Listener) -> tuple[str, list[str]]:
    """The recipe's text, and what its user should know."""
    model: str = arguments.model
    path: Path = arguments.output
    home = path.absolute().parent
    file, function = usercode.split(model, "")
    if "://" not in model and not Path(file).exists():
        raise InputError(f"{file} does not exist.")
    reference = model
    if "://" not in model:
        reference = _relative(Path(file), home) + (f":{function}" if function else "")
    name = (
        re.sub(r"[^\w.-]+", "-", Path(file.partition("@")[0]).absolute().name.removesuffix(".onnx")).strip("-.")
        or "model"
    )
    head = ["version: 1", f"name: {_yaml_value(name, home)}", f"model: {_yaml_value(reference, home)}"]
    head += [f"target: {arguments.target}      # or onnxruntime-cuda, tensorrt, openvino, litert, auto, or a list"]
    found = discover(arguments.data) if arguments.data else None
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        write_text(draft, "\n".join([*head, *(_data_lines(found.sets, home) if found else ())]))
        recipe = read_recipe(draft)
        with partial_run(
            recipe, plan_steps(recipe), ["export"], cache_dir=arguments.cache_dir, jobs=None, listener=listener
        ) as plan:
            exported = plan.results["export"].outputs["model"]
            found = _with_guesses(found, exported, Companions(recipe.model, home)) if found else _random(exported)
            sides = {"input": exported.model.inputs, "output": exported.model.outputs}
    except InputError as error:
        raise InputError(re.sub(rf"{re.escape(str(draft))}:\d+: ", "", str(error))) from error
    finally:
        draft.unlink(missing_ok=True)
    ports = [f"# {side:<6} {' '.join(str(tensor).split())}" for side, tensors in sides.items() for tensor in tensors]
    passes = _passes(recipe.targets, found, exported)
    notes = [f"# {line}" for remark in found.remarks for line in textwrap.wrap(f"Note: {remark}.", 110)]
    return "\n".join([*ports, *head, *notes, *_data_lines(found.sets, home), *passes, ""]), found.remarks


def main(arguments: Namespace) -> None:
    path: Path = arguments.output
    if path.exists() and not arguments.force:
        raise InputError(f"{path} exists. Pass --force to replace it, or name another file with --output.")
    with progress() as listener:
        text, remarks = _compose(arguments, listener)
    write_text(path, text)
    for remark in remarks:
        print(f"note: {remark}", file=sys.stderr)
    print(f"Wrote {path}. Next: optimize run {path}")
