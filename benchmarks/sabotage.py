"""Whether the default gates fail engines that are damaged, and pass those that are not.

    python benchmarks/sabotage.py --work DIR [--data DIR] [--seed N] [MODEL ...]

Without `--data`, only the tiny networks run. Outputs are kept in the work folder, so that changed gates are judged
with no new run. The gates get no labels, and only the one on lost classes gets a task. The exit status is 1 if they
pass a damaging case, or fail more than 2% of the harmless ones.

The task's own metric says what a case is, whatever the gates say. A point is 0.01 of a score, or 1% of perplexity.

    damaging    it loses 3 points or more, or nine in ten of the results of a class that has 20 or more
    between     it loses 1 to 3 points
    harmless    it loses under 1 point, and is an ordinary engine
    unfelt      it loses under 1 point, but was sabotaged: shrunken logits, say, keep their top-1
"""

import argparse
import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import measuring
import numpy as np
import sabotage_damage as damage
import sabotage_real as real
import sabotage_tiny as tiny
from sabotage_tasks import Classes, Network

from optimizer.evaluation import lost_classes
from optimizer.evaluation.accuracy import Accuracy
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.reference import Expected, ReferenceDescription
from optimizer.evaluation.request import EvaluationRequest
from optimizer.evaluation.tolerances import TOLERANCES
from optimizer.runtime.preprocess import token_mask
from optimizer.runtime.tensors import Feed

HARMLESS_BELOW, DAMAGING_FROM, MOST_FALSE_ALARMS = 0.01, 0.03, 0.02
LABELS = ("damaging", "between", "harmless", "unfelt")
# The large networks run only as these engines, besides all the damage to outputs.
_FEWER = ("INT8", "INT8 plain", "wrong calibration x0.5", "wrong calibration x1", "weight noise 0.15", "ignored mask")
ENGINES = dict.fromkeys(("minilm", "resnet18"), _FEWER) | dict.fromkeys(("resnet50", "vit"), _FEWER[:1])
ENGINES |= dict.fromkeys(("distilbert", "distilgpt2"), ("INT8", "INT8 plain", "ignored mask"))
# The gates that go by the size of the values alone, for comparison.
_BY_NORM = {"cosine", "relative_error", "agreement", "finite"}


@dataclass(frozen=True)
class Case:
    model: str
    kind: str
    strength: str
    ordinary: bool
    loss: float
    collapsed: bool
    # Each gate's value, and the metrics of those that failed.
    values: dict[str, float]
    failed: list[str]

    @property
    def label(self) -> str:
        if self.collapsed:
            return "damaging"
        if self.loss < HARMLESS_BELOW:
            return "harmless" if self.ordinary else "unfelt"
        return "between" if self.loss < DAMAGING_FROM else "damaging"

    @property
    def misjudged(self) -> bool:
        return self.label == ("harmless" if self.failed else "damaging")


def _random(seed: int, *names: str) -> np.random.Generator:
    return np.random.default_rng([seed, *(zlib.crc32(name.encode()) for name in names)])


def _kept(path: Path, make: Callable[..., Feed], *arguments: object) -> Feed:
    if not path.exists():
        np.savez(path.with_suffix(".part.npz"), **make(*arguments))
        path.with_suffix(".part.npz").rename(path)
    return dict(np.load(path))


def _evaluator(network: Network, outputs: Feed, size: int, classes: Classes | None = None) -> Evaluator:
    pairs = zip(damage.batches(outputs, size), damage.batches(network.validation, size), strict=True)
    expected = [Expected(wanted, len(next(iter(feed.values()))), extras=token_mask(feed)) for wanted, feed in pairs]
    return Evaluator(lambda: expected, EvaluationRequest(task=classes and classes.task(*outputs)))


def _collapsed(before: np.ndarray, after: np.ndarray) -> bool:
    numbers, counts = np.unique(before, return_counts=True)
    return any(10 * (after == number).sum() <= count >= 20 for number, count in zip(numbers, counts, strict=True))


def cases(name: str, network: Network, folder: Path, seed: int) -> Iterator[Case]:
    runner, size = damage.Runner(network), max(network.batch, 8)
    reference = _kept(folder / "FP32.npz", runner.run)
    evaluators = [_evaluator(network, task.head(reference), size) for task in network.tasks]
    counters = [
        task.classes and _evaluator(network, task.head(reference), size, task.classes) for task in network.tasks
    ]
    listed = [task.classes and task.classes.listed(task.head(reference)) for task in network.tasks]
    scores = [task.score(task.head(reference)) for task in network.tasks]
    description = ReferenceDescription(
        inputs=[], accepted={}, sizes=[], corners=[], spans={}, random=False, fingerprints=[]
    )
    engines = [each for each in damage.engines(network) if name not in ENGINES or each.name in ENGINES[name]]
    for variant in (*engines, *damage.edits(network)):
        random = _random(seed, name, variant.name)
        if variant.edits:
            raw = variant.make(network, reference, random)
        else:
            file = f"{variant.name} seed {seed}.npz" if variant.seeded else f"{variant.name}.npz"
            raw = _kept(folder / file, variant.make, runner, random)
        accuracy = Accuracy(description, TOLERANCES[variant.precision])
        for task, evaluator, counter, classes, before in zip(
            network.tasks, evaluators, counters, listed, scores, strict=True
        ):
            outputs = task.head(raw)
            gates = accuracy.verdict(evaluator.evaluate(damage.batches(outputs, size))).gates
            if counter:
                counted = counter.evaluate(damage.batches(outputs, size))
                gates += lost_classes.gates(counted, counted.of_reference(), ())
            yield Case(
                model=f"{name}: {task.kind} ({task.metric})",
                kind=variant.kind,
                strength=variant.strength,
                ordinary=variant.ordinary,
                loss=round(float(np.max(np.subtract(before, task.score(outputs)))), 6),
                collapsed=bool(task.classes) and _collapsed(classes, task.classes.listed(outputs)),
                values={gate.name: gate.value for gate in gates},
                failed=sorted({gate.details.get("metric", gate.name) for gate in gates if not gate.passed}),
            )


def _failing(found: list[Case], failed: Callable[[Case], object] = lambda case: case.failed) -> dict[str, str]:
    groups = {label: [case for case in found if case.label == label] for label in LABELS}
    return {label: f"{sum(bool(failed(case)) for case in group)} of {len(group)}" for label, group in groups.items()}


def report(found: list[Case]) -> bool:
    """Prints how many cases of each label fail the gates, and returns whether that is as it should be."""
    for field in ("model", "kind"):
        groups = defaultdict(list)
        for case in found:
            groups[getattr(case, field)].append(case)
        measuring.print_table([{field: name} | _failing(group) for name, group in groups.items()])
        print()
    by_norm = _failing(found, lambda case: _BY_NORM.intersection(case.failed))
    measuring.print_table([{"gates": "the defaults"} | _failing(found), {"gates": "by norm alone"} | by_norm])
    judged = [case for case in found if "lost_classes" in case.values]
    rows = {"`lost_classes` alone": judged, "where a class has collapsed": [case for case in judged if case.collapsed]}
    alone = [{"gates": name} | _failing(own, lambda case: "lost_classes" in case.failed) for name, own in rows.items()]
    measuring.print_table(alone)
    wrong = [case for case in found if case.misjudged]
    for case in wrong:
        verdict = f"fails {', '.join(case.failed)}" if case.failed else "passes"
        print(f"{case.model}, {case.kind} {case.strength}: loses {100 * case.loss:.1f} points and {verdict}")
    harmless = sum(case.label == "harmless" for case in found)
    return all(case.failed for case in wrong) and len(wrong) <= MOST_FALSE_ALARMS * harmless


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=", ".join([*tiny.NETWORKS, *real.NETWORKS]))
    parser.add_argument("--data", type=Path, help="holds imagenet/, sst2/, stsb/, coco/, yolo/ and onnx/")
    parser.add_argument("--work", type=Path, required=True, help="models, outputs and each case's figures go here")
    parser.add_argument("--seed", type=int, default=1, help="of the tiny networks, the noise and the damage")
    given = parser.parse_args()
    known = [*tiny.NETWORKS, *(real.NETWORKS if given.data else ())]
    if unknown := set(given.models) - set(known):
        parser.error(f"{', '.join(sorted(unknown))}: choose from {', '.join(known)}. Trained networks need --data.")
    found = []
    for name in given.models or known:
        folder = given.work / "sabotage" / (f"{name}-{given.seed}" if name in tiny.NETWORKS else name)
        folder.mkdir(parents=True, exist_ok=True)
        if name in tiny.NETWORKS:
            network = tiny.NETWORKS[name](folder / "model.onnx", _random(given.seed, name))
        else:
            network = real.NETWORKS[name](given.data, given.work)
        judged = list(cases(name, network, folder, given.seed))
        (folder / f"cases-{given.seed}.json").write_text(json.dumps(list(map(asdict, judged)), indent=1))
        found += judged
    return 0 if report(found) else 1


if __name__ == "__main__":
    sys.exit(main())
