"""`crops`: runs the first few of `stages` in FP32, and keeps what the next is to be calibrated and judged on.

Where it runs them all, it keeps only their results, which are the reference of `chain`.
"""

import json
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from optimizer.api import Context, Pass, Setting, Uses, stage_input
from optimizer.data.crops import CLASSES, FOLDER, RESULTS, TEXTS, CropsOptions
from optimizer.evaluation.chain_task import Things, outline_of
from optimizer.recipe.stages import StageRole
from optimizer.runtime import Array, InputError, polygons, suggest
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.predictors.chain import ChainPredictor, Entry, Stage
from optimizer.runtime.preprocess import image_files
from optimizer.runtime.recognition import metadata_classes
from optimizer.runtime.tasks import Task
from passes import stage_inputs
from passes.export import model_caller

# So many crops are kept at most, and of one image no more than its share of those, unless that is under so many.
_MOST_CROPS, _FEWEST_OF_AN_IMAGE = 2048, 4
_WRONG_ORDER = "text-recognition", "text-orientation"


def prepare(options: CropsOptions, setting: Setting) -> Uses:
    """The planner of `stages` adds the whole images, and the models."""
    return Uses(tools=["onnxruntime", "pillow"])


def _exact_stage(role: StageRole, context: Context[Any]) -> Predictor:
    original, task, preprocessing = (
        context.inputs[stage_input(kind, role.name)] for kind in ("original", "task", "preprocessing")
    )
    if question := preprocessing.meta["question"]:
        raise InputError(question)
    return Predictor.of_model(task.processor, FunctionRunner(model_caller(original)), original.inputs)


def _check_first(task: Task, roles: Sequence[StageRole]) -> None:
    if type(task).cut_out is Task.cut_out:
        raise InputError(
            f"the first stage must find things, and the task of `{roles[0].name}` is {task.name}. "
            "Give it a `task` such as `detection` or `text-detection`."
        )
    classes = getattr(task, "labels", ())
    for role in roles:
        if unknown := [name for name in role.only if name not in classes and not (name.isdecimal() and not classes)]:
            raise InputError(
                f"`only` of `{role.name}`: the first stage has no class `{unknown[0]}`. {suggest(unknown[0], classes)}"
            )


def _check_order(stages: Sequence[Stage]) -> None:
    for reader, turner in combinations(stages, 2):
        if (reader.predictor.processor.task.name, turner.predictor.processor.task.name) == _WRONG_ORDER:
            raise InputError(f"`{turner.name}` turns lines upright after `{reader.name}` has read them. Put it before.")


def _labels(entries: Sequence[Entry], truth: Things, role: StageRole) -> list[str | None]:
    """Return the true class or text of each entry that has a true thing's place."""
    pairs = dict(polygons.pair_up(polygons.ious(list(map(outline_of, entries)), truth.outlines)))
    labels = [name for (name,) in truth.classes] if role.labelled else truth.texts
    return [labels[pairs[row]] if row in pairs else None for row in range(len(entries))]


def _save(crops: Sequence[Array], image: str, folder: Path) -> list[str]:
    """Save an image's crops beside each other, and return their names."""
    from PIL import Image

    names = [f"{image.replace('/', '-')[-200:]}-{number}.png" for number in range(len(crops))]
    for name, pixels in zip(names, crops, strict=True):
        Image.fromarray(pixels).save(folder / name, compress_level=1)
    return names


def _may_read(role: StageRole, context: Context[Any]) -> bool:
    """Whether the stage may be one that reads text, which only its own `task` step decides."""
    outputs, named = context.inputs[stage_input("original", role.name)].model.outputs, context.facts["task"]
    return named == "text-recognition" if named else any(len(tensor.shape or ()) == 3 for tensor in outputs)


def _classes(role: StageRole, context: Context[Any]) -> Sequence[str]:
    """Return a `labelled` stage's own classes, or else those of the data's boxes in order."""
    data, model = stage_inputs.images(context, "images"), context.load_model(stage_input("original", role.name))
    true = [name for _, name in sorted(data.categories().items())] or data.class_names()
    return context.facts["classes"] or metadata_classes(model.metadata_props) or true


def _write_crops(chain: ChainPredictor, role: StageRole, options: CropsOptions, context: Context[Any]) -> None:
    data, home = stage_inputs.images(context, "images"), context.output("samples")
    (listing, rows), table = data.chosen_rows(), dict[str, str | None]()
    (home / FOLDER).mkdir()
    most, stage = max(_MOST_CROPS // len(rows), _FEWEST_OF_AN_IMAGE), Stage(role.name, chain, role.only)
    for row in rows[:: -(-len(rows) * most // _MOST_CROPS)]:
        found = [each for each in chain.crops(listing.items[row]) if stage.takes(each[0])]
        entries, crops = zip(*found[:: -(-len(found) // most)], strict=True) if found else ((), ())
        labels: Sequence[str | None] = [None] * len(entries)
        if listing.annotations and "rows" in (true := listing.annotations(row)):
            labels = _labels(entries, Things.true(true, image_files.upright_size(listing.items[row])), role)
        table |= zip(_save(crops, f"{row}-{listing.names[row]}", home / FOLDER), labels, strict=True)
    if not table:
        raise data.error(
            f"the stages before `{role.name}` find nothing for it in these images. Check the first one's "
            "preprocessing and `score`, or give images that hold its things."
        )
    context.notes["crops"] = len(table)
    # Calibration is to see the false finds too, which have no label.
    if options.data != "calibration" and any(table.values()) and (role.labelled or _may_read(role, context)):
        column, file = ("label", CLASSES) if role.labelled else ("text", TEXTS)
        lines = (json.dumps({"file": name, column: label}) + "\n" for name, label in table.items() if label)
        (home / file).write_text("".join(lines), encoding="utf-8")


def run(options: CropsOptions, context: Context[Any]) -> None:
    roles, whole = context.facts["stages"], context.facts.get("whole")
    first, *later = (_exact_stage(role, context) for role in (roles if whole else roles[:-1]))
    _check_first(first.processor.task, roles)
    chain = ChainPredictor.of(
        first, [Stage(role.name, own, role.only) for role, own in zip(roles[1:], later, strict=False)]
    )
    if whole:
        _check_order(chain.later)
        listing, rows = stage_inputs.images(context, "images").chosen_rows()
        with (context.output("samples") / RESULTS).open("w", encoding="utf-8") as file:
            file.writelines(json.dumps([entry for entry, _ in chain.crops(listing.items[row])]) + "\n" for row in rows)
    else:
        _write_crops(chain, roles[-1], options, context)
    classes = _classes(roles[-1], context) if roles[-1].labelled and not whole else []
    context.describe("samples", lines=first.processor.task.name == "text-detection", classes=classes)


PASS = Pass(CropsOptions, run, gives=("samples",), prepare=prepare, internal=True)
