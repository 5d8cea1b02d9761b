"""For `fidelity`: the export against its framework, on real batches and at the profiles' corners."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from optimizer import frameworks
from optimizer.api import MODEL, Context
from optimizer.core.tensors.corners import CornerSamples
from optimizer.core.tensors.feeds import format_shapes, stretch
from optimizer.frameworks import ExportRequest, SourceRunner
from optimizer.frameworks.stated.sentence_transformers import SentenceHead
from optimizer.runtime import Array, Feed, InputError
from optimizer.runtime.batching import batch_size, rebatch
from optimizer.runtime.preprocess import conform
from optimizer.runtime.preprocess.images import ImagePreprocessor, image_input
from optimizer.runtime.preprocess.text import POOLING_MASK
from optimizer.runtime.profiles import narrow_inputs

if TYPE_CHECKING:
    from optimizer.frameworks.export_check import ExportChecker

_MAX_TEXTS = 3


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _real_batches(context: Context[Any]) -> Iterator[tuple[int, Feed]]:
    """Yield the data as the engine gets it, each part with the number of its batch."""
    data, original = context.data["validation"], context.inputs["original"]
    inputs = narrow_inputs(original.inputs, context.profiles) if data.adapts else original.inputs
    for number, batch in enumerate(data.batches(inputs)):
        for feed, _ in rebatch(batch.feed, inputs, context.profiles):
            yield number, feed


def _run_real(source: SourceRunner, feed: Feed, place: str, context: Context[Any]) -> tuple[Feed, list[Array]]:
    """Return `feed` and the source's outputs. If the source refuses that batch size, use its example's."""
    try:
        return feed, source(feed)
    except Exception as error:
        refusal = f"the source model fails on {place}, {format_shapes(feed)}: {_first_line(error)}"
    size, example = batch_size(feed), context.inputs["original"].model.example
    resized = {n: stretch(a, example[n][:1]) if a.shape[:1] == (size,) else a for n, a in feed.items()}
    try:
        outputs = source(resized)
    except Exception as error:
        raise InputError(f"{refusal}\n  The export is unproven there. Change the data or the model.") from error
    context.warnings.append(f"{refusal}. The export was checked on {format_shapes(resized)} in its place")
    return resized, outputs


def _run_corner(source: SourceRunner, feed: Feed) -> Feed:
    try:
        return {str(index): array for index, array in enumerate(source(feed))}
    except Exception as error:
        print(f"The source fails on {format_shapes(feed)}: {error}")
        raise InputError(_first_line(error)) from error


def _compare(checker: ExportChecker, feed: Feed, wanted: list[Array], place: str) -> float:
    """Return the export's error on `feed`, or raise InputError if that is beyond the tolerance."""
    from optimizer.runtime.engines.onnxruntime import REFUSALS

    try:
        difference = checker.difference(feed, wanted)
    except REFUSALS as error:
        problem, advice = f"the export fails where the source does not ({_first_line(error)})", checker.advice()
    else:
        if difference.error <= checker.tolerance:
            return difference.error
        problem, advice = difference.description, checker.advice(difference.error)
    raise InputError(f"the export differs from the source on {place}, {format_shapes(feed)}: {problem}.\n  {advice}")


def _other_shapes(context: Context[Any]) -> Iterator[tuple[str, Feed]]:
    """Yield a wide and a tall image, if the engine is to take images of any shape."""
    from optimizer.evaluation.library.items import choose_items

    inputs, preprocessor = context.inputs["original"].inputs, context.inputs["task"].processor.preprocessor
    image = image_input(inputs)
    if (
        image
        and isinstance(preprocessor, ImagePreprocessor)
        and not (context.profiles or preprocessor.input_size(image))
    ):
        for name, item in choose_items(preprocessor, [], "", inputs).items():
            yield name, conform(next(preprocessor.prepare([item], inputs)), inputs).feed


def check_export(
    request: ExportRequest, head: SentenceHead | None, data: str, session: Any, context: Context[Any]
) -> None:
    """Raise InputError unless `session`, which runs the export, computes what the source does."""
    from optimizer.frameworks import export_check, pooling, sample_batches

    original = context.inputs["original"]
    source = frameworks.load(
        request, [tensor.name for tensor in original.inputs if not (head and tensor.name == POOLING_MASK)]
    )
    if head:
        source = pooling.pooled_runner(source, head, request.files)
    checker = export_check.ExportChecker(original.folder / MODEL, request.options.tolerance, session)
    if original.model.generation:
        feed = {name: array[:_MAX_TEXTS] for name, array in next(_real_batches(context))[1].items()}
        whole = original.model.decoder(original.model.model_runner(session)).with_generated_text(feed)
        context.notes["error"] = _compare(checker, whole, source(whole), f"batch 0 of data.{data}")
        return
    chosen, samples = sample_batches.choose(_real_batches(context)), CornerSamples()
    errors = []
    for number, feed in chosen:
        place = f"batch {number} of data.{data}"
        errors.append(_compare(checker, *_run_real(source, feed, place, context), place))
        samples.add(feed)
    for name, feed in _other_shapes(context):
        try:
            wanted = _run_corner(source, feed)
        except InputError:
            continue
        errors.append(_compare(checker, feed, list(wanted.values()), name))
    corners = []
    for corner in samples.run(partial(_run_corner, source), context.profiles):
        if corner.caveat:
            context.warnings.append(f"the export was not checked at the corner {corner.label}, where the source fails")
        elif corner.feed is not None and corner.outputs is not None:
            errors.append(_compare(checker, corner.feed, list(corner.outputs.values()), f"the corner {corner.label}"))
            corners.append(corner.label)
    context.notes |= {"error": max(errors), "batches": len(chosen), "corners": corners}
