"""`stages`: each is a recipe of its own, and some of the shared options are for the chain of them all."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import field_validator

from optimizer.core.options import Names, Options
from optimizer.data import DataSet
from optimizer.data.crops import Crops
from optimizer.data.images import Images
from optimizer.data.preprocessing import ImageOptions
from optimizer.evaluation.chain_task import Chain
from optimizer.evaluation.metrics import Metrics
from optimizer.recipe.defaults import ACCURACY_GATE, BASELINE_GATE
from optimizer.recipe.document import Document
from optimizer.recipe.entries import Entry
from optimizer.recipe.goal import Goal

# What the first stage's entries may hold themselves.
_OWN_KEYS = ("label", "score", "box", "polygon", "mask", "area", "keypoints")
_CHAIN_METRICS = {metric.name for metric in Chain.metrics}


class StageOptions(Options):
    name: str
    """It comes before its steps' ids. A later stage's result has this key in each of the first one's entries."""
    model: str
    """As the recipe's `model`."""
    task: str | dict[str, Any] | None = None
    """As the recipe's `task`. The first must find things, and a later one must take images."""
    passes: list[Any] | None = None
    """In place of the recipe's `passes`, for this stage."""
    only: Names = ()
    """For a later stage: the first one's classes that it runs on. Its result is null for the others."""
    labelled: bool = False
    """For a later classifier: the classes of the data's boxes are its own, and not the first stage's."""

    @field_validator("name")
    @classmethod
    def _is_a_key(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"`{name}` becomes part of a file name. Use letters, digits, `-` and `_`.")
        return name


@dataclass(frozen=True)
class StageRole:
    """A stage's place in the chain. It is part of the key of each step that runs several."""

    name: str
    only: tuple[str, ...] = ()
    labelled: bool = False
    later: bool = True


def check_roles(roles: list[StageRole], document: Document) -> None:
    if len(roles) < 2:
        raise document.error(("stages",), " needs two stages or more. For one, write `model`.")
    for number, role in enumerate(roles):
        place, earlier = ("stages", number), roles[:number]
        if earlier and role.name in (*(other.name for other in earlier), *_OWN_KEYS):
            raise document.error((*place, "name"), f": `{role.name}` is taken. Give it another.")
        if role.only and not earlier:
            raise document.error((*place, "only"), ": it is for a later stage. Remove it.")
        if role.labelled and (not earlier or any(other.labelled for other in earlier)):
            raise document.error((*place, "labelled"), ": it is for one later stage. Remove it.")


def whole_images(data: Mapping[str, DataSet], document: Document) -> dict[str, Images]:
    found = {}
    for name, own in data.items():
        if not isinstance(own, Images):
            raise document.error(("data",), f": `stages` run on `images`, and `{name}` has none. Give it a folder.")
        if own.preprocessing.build().pixel_range:
            raise document.error(
                ("data", name, "pixel_range"), ": crops have 8 bits. Convert the images, and remove it."
            )
        found[name] = own.with_label_kind()
    return found


def data_for(
    whole: Mapping[str, Images], roles: Sequence[StageRole], number: int, preprocessing: ImageOptions
) -> tuple[dict[str, DataSet], dict[str, str]]:
    """Return the data sets of the stage at this place, and the whole recipe's name for each."""
    role, found = roles[number], dict[str, DataSet]()
    if not number and not any(each.labelled for each in roles):
        return dict(whole), {name: name for name in whole}
    for name, images in whole.items():
        if number:
            found[name] = Crops.of(images, name, preprocessing).named(f"{role.name}.{name}")
        else:
            found[name] = images.model_copy(update={"annotations": None, "classes": None})
    return found, {name: f"{role.name}.{name}" for name in whole}


def chain_metrics(metrics: Metrics | None, *, others: bool = False) -> Metrics | None:
    """Return the limits that are on the whole chain, or else the `others`, which are the first stage's."""
    limits = [
        (name, limit) for name, limit in (metrics.each() if metrics else ()) if (name in _CHAIN_METRICS) != others
    ]
    return Metrics.of(limits) if limits else None


def goal_for(goal: Goal, *, first: bool) -> Goal:
    """Return a stage's own goal. It may use the whole budget, and the choice among all the candidates divides that."""
    own = chain_metrics(goal.metrics, others=True) if first else None
    return goal.model_copy(update={"metrics": own, "within": goal.nearest_drop})


def _shared_options(entry: Entry, *, first: bool) -> Options:
    """Return the options of one of the recipe's own `passes`, as a stage gets them."""
    options: Any = entry.options
    changes: dict[str, Any] = {}
    if entry.name in (ACCURACY_GATE, BASELINE_GATE):
        changes = {"metrics": chain_metrics(options.metrics, others=True) if first else None}
        changes |= {} if first else {"postprocess": None, "reference": None}
    elif getattr(options, "budget", None):
        own = chain_metrics(options.budget, others=True) if first else None
        changes = {
            "budget": own,
            "within": Goal(within=options.within, metrics=options.budget).nearest_drop,
        }
    elif entry.name == "benchmark" and not first:
        changes = {"min_items_per_second": None}
    elif entry.name == "package" and not first:
        changes = {"name": None, "network": None, "labels": None, "properties": {}}
    return entry.options.model_copy(update={key: new for key, new in changes.items() if getattr(options, key) != new})


def entries_for(entries: Mapping[str, Entry], document: Document, *, first: bool, shared: bool) -> dict[str, Entry]:
    """Return a stage's entries. The `shared` ones are the recipe's, and the others the stage's own."""
    found: dict[str, Entry] = {}
    dropped: dict[str, tuple[str, ...]] = {}
    for entry in entries.values():
        options = _shared_options(entry, first=first) if shared else entry.options
        if entry.name == "tune":
            if getattr(options, "decoder", None) not in (None, "pillow"):
                raise document.error((*entry.place, "decoder"), ": Pillow reads the images of `stages`. Remove it.")
            options = options.model_copy(update={"decoder": "pillow"})
        if entry.name == "package":
            if getattr(options, "raw", None):
                raise document.error((*entry.place, "raw"), ": Triton cannot run `stages`, and `optimize serve` can.")
            options = options.model_copy(update={} if entry.traits.package_format == "deepstream" else {"raw": False})
        needs = tuple(name for need in entry.needs for name in dropped.get(need, (need,)))
        if not first and (entry.name == BASELINE_GATE or entry.traits.package_format == "oci"):
            if not shared:
                raise document.error(entry.place, " is for the whole release. Move it to the recipe's own `passes`.")
            dropped[entry.id] = needs
        else:
            found[entry.id] = replace(entry, options=options, needs=needs)
    return found
