"""The `metrics` block of a recipe, and its defaults."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt, TypeAdapter, create_model, model_validator

from optimizer.errors import InputError, suggest
from optimizer.options import AnyCase, Number, Options, Share
from optimizer.options.usercode import Function
from optimizer.system import plugins

if TYPE_CHECKING:
    from optimizer.data import DataSet

Confidence = Annotated[Number, Field(ge=0.5, lt=1)]
NonNegative = Annotated[Number, Field(ge=0)]
THRESHOLDS = ("min", "max", "max_drop")
BOX_METRICS = frozenset({"map", "box_agreement", "box_recall", "box_precision", "box_iou", "score_drift"})
# These are of the worst sample, channel or value, and have no interval to judge.
WITHOUT_INTERVAL = frozenset({"max_abs_error", "channel_error", "sample_error", "score_shift", "rare_values"})
_NO_DROP = ("allclose", "rare_values", "decisions")
_DRIFT = 0.1


class Limit(Options):
    output: str | None = None
    """The output to judge. The default is every one, or for class metrics the first that the labels fit."""
    confidence: Confidence | None = None
    """Judge the unfavourable end of the interval at this confidence, and not the measured value."""
    slices: Annotated[Literal["class", "group"], AnyCase] | None = None
    """The limit must also hold for each class, or for each value of the data set's `group` column."""
    min_samples: PositiveInt = 5
    """A smaller slice is not judged."""

    needs_threshold: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_threshold(self) -> Limit:
        if self.needs_threshold and not self.thresholds():
            keys = " or ".join(f"`{name}`" for name in THRESHOLDS if name in type(self).model_fields)
            raise ValueError(f"there is no threshold. Give {keys}.")
        return self

    def thresholds(self) -> dict[str, float]:
        return {key: value for key in THRESHOLDS if (value := getattr(self, key, None)) is not None}


class Floor(Limit):
    min: Annotated[Number, Field(ge=-1, le=1)] | None = None
    """The least that passes."""
    max_drop: Share | None = None
    """The most that it may fall below the reference's own score. `0.01` and `1%` are one point."""


class Ceiling(Limit):
    max: NonNegative | None = None
    """The most that passes."""


class ErrorRate(Ceiling):
    max_drop: NonNegative | None = None
    """The most that it may rise above the reference's own. `0.01` and `1%` are one point."""


class Perplexity(Ceiling):
    max_drop: NonNegative | None = None
    """The most that it may rise, as a share of the reference's."""


class Closeness(Floor):
    """`min` is the share of samples that must be close, and defaults to all."""

    rtol: NonNegative = 1e-3
    """The error allowed as a share of the reference's value."""
    atol: NonNegative = 1e-5
    """The error allowed on top of that."""

    needs_threshold: ClassVar[bool] = False


class BoxOptions(Options):
    score: Share | None = None
    """The threshold that the detector is deployed with. The default is the task's, or else 0.5."""
    iou: Annotated[Share, Field(gt=0)] = 0.5
    """The overlap at which two boxes of one class match."""


class Matching(BoxOptions, Floor):
    pass


class Drift(BoxOptions, Ceiling):
    pass


class Custom(Limit):
    function: Function
    """`file.py:function`. From the outputs, the reference's and the labels to a number, or one a sample."""
    min: Number | None = None
    """The least that passes."""
    max: Number | None = None
    """The most that passes."""
    max_drop: NonNegative | None = None
    """The most that it may be worse than its value for the reference."""
    lower_is_better: bool | None = None
    """For an error rate or a loss: `max_drop` is then the most that it may rise. Left out, higher is better."""

    @property
    def key(self) -> str:
        return f"{self.function.path}:{self.function.name}:{self.max_drop is not None}"


def _several(kind: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda v: v if isinstance(v, list | tuple) else [v or {}], json_schema_input_type=kind | list[kind] | None
    )


Floors = Annotated[tuple[Floor, ...], _several(Floor)]
Ceilings = Annotated[tuple[Ceiling, ...], _several(Ceiling)]


def task_scores() -> dict[str, Any]:
    """The `Score` of each metric that some task has, and that is not a field of `Metrics`."""
    tasks = (plugins.load(plugins.TASKS, name) for name in plugins.names(plugins.TASKS))
    return {name: score for task in tasks for name, score in task.scores.items() if name not in Metrics.model_fields}


class Metrics(Options):
    """Each takes one limit, or a list of limits. So do the tasks' own metrics."""

    model_config = ConfigDict(extra="allow")

    top1: Floors = ()
    """The share of samples whose label has the highest score."""
    top5: Floors = ()
    """The share of samples whose label is among the five highest."""
    agreement: Floors = ()
    """The share of predictions equal to the reference's. It needs no labels."""
    decisions: Floors = ()
    """The share of top classes equal to the reference's, where those are no near tie. It needs no labels."""
    expected_drop: Ceilings = ()
    """The accuracy that changed top classes cost, if the reference's probabilities are right. It needs no labels."""
    rare_values: Floors = ()
    """For a boolean, integer or text output: the lowest recall or precision of any value, against the reference."""
    cosine: Floors = ()
    """The mean cosine similarity of each sample's output with the reference's."""
    kl: Ceilings = ()
    """The mean Kullback-Leibler divergence from the reference's class probabilities."""
    relative_error: Ceilings = ()
    """The norm of the error over the norm of the reference, on all samples together."""
    scaled_error: Ceilings = ()
    """The error over how much the reference varies between samples, with every channel on its own scale."""
    channel_error: Ceilings = ()
    """`scaled_error` of the worst channel, along any axis."""
    sample_error: Ceilings = ()
    """`scaled_error` of the worst sample, once one in 200 is set aside."""
    score_shift: Ceilings = ()
    """For values between 0 and 1: the share by which those of 0.25 or more have moved one way, in the worst channel."""
    max_abs_error: Ceilings = ()
    """The largest error of any value. More samples can only raise it, so `confidence` does not apply."""
    allclose: Annotated[tuple[Closeness, ...], _several(Closeness)] = ()
    """`numpy.allclose`, for each sample."""
    map: Floors = ()
    """COCO's mean average precision over IoU 0.5 to 0.95. It needs `annotations`."""
    box_agreement: Annotated[tuple[Matching, ...], _several(Matching)] = ()
    """The share of both sides' boxes at `score` that the other has too. It implies the next three limits."""
    box_recall: Annotated[tuple[Matching, ...], _several(Matching)] = ()
    """The share of the reference's boxes at `score` that the engine has too."""
    box_precision: Annotated[tuple[Matching, ...], _several(Matching)] = ()
    """The share of the engine's boxes at `score` that the reference has too."""
    score_drift: Annotated[tuple[Drift, ...], _several(Drift)] = ()
    """The mean change in the score of a box that both have. `box_agreement` implies a limit of 0.1."""
    box_iou: Annotated[tuple[Matching, ...], _several(Matching)] = ()
    """The mean overlap of a box that both have with its counterpart."""
    mask_iou: Floors = ()
    """The overlap of foreground masks, by class: with the labels if they are masks, and else with the reference's."""
    spearman: Floors = ()
    """The rank correlation of scores, or of the cosines of pairs of embeddings: with the labels, or the reference's."""
    custom: Annotated[tuple[Custom, ...], _several(Custom)] = ()
    """A function of your own."""

    @model_validator(mode="before")
    @classmethod
    def _read_task_scores(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not (others := {n: v for n, v in given.items() if n not in cls.model_fields}):
            return given
        limits: dict[str, Any] = {
            name: (Annotated[tuple[score.limit, ...], _several(score.limit)], ())  # type: ignore[name-defined]
            for name, score in task_scores().items()
            if name in others
        }
        return given | dict(create_model("Scores", __base__=Options, **limits).model_validate(others))

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        own = handler.resolve_ref_schema(schema)
        for name, score in task_scores().items():
            if name in cls.model_fields:
                continue
            limit = handler(TypeAdapter(score.limit).core_schema)
            own["properties"][name] = {
                "anyOf": [limit, {"type": "array", "items": limit}],
                "description": score.meaning,
            }
        own["additionalProperties"] = False
        return schema

    @model_validator(mode="after")
    def _usable(self) -> Metrics:
        if not any(True for _ in self.each()):
            raise ValueError("it is empty. Name a metric, or leave it out for the defaults.")
        if extreme := [name for name, limit in self.each() if name in WITHOUT_INTERVAL and limit.confidence]:
            raise ValueError(f"`{extreme[0]}` has no interval to judge. Use `allclose` with `min` and `confidence`.")
        return self

    def each(self) -> Iterator[tuple[str, Limit]]:
        return ((name, limit) for name, limits in self for limit in limits)

    def with_implied(self) -> Metrics:
        """With the limits that `box_agreement` stands for, since lost boxes hide in a share of both sides'."""
        drifts = (
            Drift(max=_DRIFT, score=limit.score, iou=limit.iou) for limit in self.box_agreement if limit.min is not None
        )
        implied = {"box_recall": self.box_agreement, "box_precision": self.box_agreement, "score_drift": tuple(drifts)}
        return self.model_copy(update={name: limits for name, limits in implied.items() if not getattr(self, name)})

    def over(self, defaults: Metrics) -> Metrics:
        """These, and `defaults` for each metric and output that they do not name."""

        def kept(name: str) -> tuple[Limit, ...]:
            named = {limit.output for limit in getattr(self, name, ())}
            return tuple(limit for limit in getattr(defaults, name) if named.isdisjoint({None, limit.output}))

        return self.model_copy(update={name: getattr(self, name, ()) + kept(name) for name, _ in defaults})

    def as_drops(self, drop: float) -> Metrics | None:
        """The scores among these, each allowed to fall by `drop`, or by its own `max_drop`. None if there are none."""
        scores: dict[str, Any] = {}
        for name, limit in self.each():
            # A function of the user's own has no known scale.
            own = limit.thresholds().get(
                "max_drop", drop if isinstance(limit, Floor | ErrorRate | Perplexity) and name not in _NO_DROP else None
            )
            if own is not None:
                scores[name] = (
                    *scores.get(name, ()),
                    limit.model_copy(update={"min": None, "max": None, "max_drop": own}),
                )
        return Metrics.model_construct(None, **scores) if scores else None

    def check_outputs(self, outputs: list[str]) -> None:
        for name, limit in self.each():
            if limit.output is not None and limit.output not in outputs:
                raise InputError(f"there is no output `{limit.output}` for {name}. {suggest(limit.output, outputs)}")

    def check_data(self, data: DataSet) -> None:
        for name, limit in self.each():
            if lack := _lacking(name, limit, data):
                raise InputError(lack)

    def measurable(self, data: DataSet) -> Metrics | None:
        """Those that `data` has the labels for. None if there are none."""
        kept = {name: tuple(limit for limit in limits if not _lacking(name, limit, data)) for name, limits in self}
        return self.model_copy(update=kept) if any(kept.values()) else None


def _lacking(name: str, limit: Limit, data: DataSet) -> str | None:
    """Why `data` will not do for this limit."""
    if name in ("top1", "top5") and not data.labelled:
        return f"{name} needs labels, and the data has none. Give it some, or use `agreement`."
    if name not in Metrics.model_fields and task_scores()[name].labelled and not (data.labelled or data.annotated):
        return f"{name} needs labels, and the data has none. Give it some, or leave `metrics` out."
    if name == "map" and not data.annotated:
        return "map needs true boxes. Give the images `annotations`, or use `box_agreement`."
    if limit.slices == "group" and getattr(data, "group", None) is None:
        return f"{name} has `slices: group`. Name that column with `group` in the data set."
    return None
