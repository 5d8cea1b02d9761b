"""Measures a job of `stages` from raw images, against the results of the FP32 models and against the labels."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

from optimizer.data.images import Images
from optimizer.evaluation.chain_task import RESULT, Chain
from optimizer.evaluation.evaluation import Evaluation
from optimizer.evaluation.reference import Expected
from optimizer.evaluation.scoring import Scorer
from optimizer.runtime import InputError, np
from optimizer.runtime.items import Item
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess import ANNOTATIONS, GROUPS, NAMES, image_files
from optimizer.runtime.tasks import Task
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tasks.text_orientation import TextOrientation
from optimizer.runtime.tasks.text_recognition import TextRecognition


def chain_task(later: Mapping[str, Task], labelled: str | None) -> Chain:
    """Return the task that judges later stages of these names and tasks. A line's angle shows in its text."""
    readers = {name: task for name, task in later.items() if isinstance(task, TextRecognition)}
    reader = next(reversed(readers), None)
    classifiers = (name for name, task in later.items() if isinstance(task, Classification))
    judged = tuple(name for name in classifiers if not (reader and isinstance(later[name], TextOrientation)))
    ignore_case = bool(reader and readers[reader].ignore_case)
    return Chain(
        reader=reader, ignore_case=ignore_case, classifiers=judged, labelled=labelled if labelled in judged else None
    )


def results(predictor: Predictor, data: Images) -> Iterator[str]:
    """Yield each image's result as JSON."""
    listing, rows = data.chosen_rows()
    with closing(predictor.predict([Item(listing.items[row], listing.names[row]) for row in rows])) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, InputError):
                raise data.error(str(outcome))
            yield json.dumps(outcome)


def evaluate(task: Chain, data: Images, got: Iterable[str], reference: Iterable[str]) -> Evaluation:
    (listing, rows), scorer = data.chosen_rows(), Scorer(task, by_convention=False)
    for row, ours, theirs in zip(rows, got, reference, strict=True):
        extras = {NAMES: listing.names[row]} | ({GROUPS: listing.groups[row]} if listing.groups else {})
        if listing.annotations:
            size = image_files.upright_size(listing.items[row])
            extras[ANNOTATIONS] = json.dumps(listing.annotations(row) | {"own_size": size})
        batch = Expected(
            {RESULT: np.array([theirs])}, 1, extras={name: np.array([text]) for name, text in extras.items()}
        )
        scorer.add(batch, batch.outputs, {RESULT: np.array([ours])})
    found = {side: dict(Counter(map(str, classes))) for side, classes in scorer.found.items()}
    return Evaluation(
        count=len(rows),
        outputs=[],
        comparisons={},
        non_finite={},
        labelled=False,
        labels=None,
        extras={},
        scored=scorer.finish(),
        found=found.get("engine"),
        reference_found=found.get("reference"),
    )
