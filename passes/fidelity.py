"""`fidelity`: the export against its framework, on real batches and at the profiles' corners.

`parity` holds an engine against the export, and takes this step's empty output, so that it waits for this link too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from optimizer import frameworks
from optimizer.api import MODEL, Context, Implied, Options, Pass, Setting, Uses
from optimizer.core.tensors import feeds
from optimizer.core.tensors.corners import CornerSamples
from optimizer.frameworks import ExportOptions, SourceRunner
from optimizer.runtime import Array, Feed, InputError
from optimizer.runtime.batching import batch_size, rebatch
from optimizer.runtime.generation import GENERATED
from optimizer.runtime.profiles import narrow_inputs
from optimizer.runtime.tensors import spell
from passes import export
from passes.export import ExportFacts

if TYPE_CHECKING:
    from optimizer.frameworks.export_check import ExportChecker
    from optimizer.frameworks.huggingface import GeneratingRunner

_MAX_TEXTS, _NEW_TOKENS = 3, 16


class FidelityOptions(Options):
    data: str
    export: ExportOptions


def implied(data: str, setting: Setting) -> dict[str, Implied]:
    """Return the `Uses.implied` of a gate that reads this data set. An ONNX source is its own export: it has none."""
    options = setting.upstream.get("original")
    if not isinstance(options, ExportOptions) or export.identify(options, setting).framework == "onnx_file":
        return {}
    return {"fidelity": Implied("fidelity", FidelityOptions(data=data, export=options))}


def prepare(options: FidelityOptions, setting: Setting) -> Uses:
    return replace(export.source_uses(options.export, setting), data={"validation": setting.data_set(options.data)})


def _format_shapes(feed: Feed) -> str:
    return ", ".join(f"{name} {spell(array.shape)}" for name, array in feed.items())


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _real_batches(context: Context[ExportFacts]) -> Iterator[tuple[int, Feed]]:
    """Yield the data as the engine gets it, each part with the number of its batch."""
    data, original = context.data["validation"], context.inputs["original"]
    inputs = narrow_inputs(original.inputs, context.profiles) if data.adapts else original.inputs
    for number, batch in enumerate(data.batches(inputs)):
        for feed, _ in rebatch(batch.feed, inputs, context.profiles):
            yield number, feed


def _run_real(source: SourceRunner, feed: Feed, place: str, context: Context[ExportFacts]) -> tuple[Feed, list[Array]]:
    """Return `feed` and the source's outputs. If the source refuses that batch size, use its example's."""
    try:
        return feed, source(feed)
    except Exception as error:
        refusal = f"the source model fails on {place}, {_format_shapes(feed)}: {_first_line(error)}"
    size, example = batch_size(feed), context.inputs["original"].model.example
    resized = {n: feeds.stretch(a, example[n][:1]) if a.shape[:1] == (size,) else a for n, a in feed.items()}
    try:
        outputs = source(resized)
    except Exception as error:
        raise InputError(f"{refusal}\n  The export is unproven there. Change the data or the model.") from error
    context.warnings.append(f"{refusal}. The export was checked on {_format_shapes(resized)} in its place")
    return resized, outputs


def _run_corner(source: SourceRunner, feed: Feed) -> Feed:
    try:
        return {str(index): array for index, array in enumerate(source(feed))}
    except Exception as error:
        print(f"The source fails on {_format_shapes(feed)}: {error}")
        raise InputError(_first_line(error)) from error


def _compare(judge: ExportChecker, feed: Feed, wanted: list[Array], place: str) -> float:
    """Return the export's error on `feed`, or raise InputError if that is beyond the tolerance."""
    from optimizer.runtime.engines.onnxruntime import REFUSALS

    try:
        difference = judge.difference(feed, wanted)
    except REFUSALS as error:
        problem, advice = f"the export fails where the source does not ({_first_line(error)})", judge.advice()
    else:
        if difference.error <= judge.tolerance:
            return difference.error
        problem, advice = difference.description, judge.advice(difference.error)
    raise InputError(f"the export differs from the source on {place}, {_format_shapes(feed)}: {problem}.\n  {advice}")


def _check_generation(
    source: SourceRunner, judge: ExportChecker, options: FidelityOptions, context: Context[ExportFacts]
) -> None:
    """Compare one full pass, and a padded batch's greedy continuations with the framework's of each text alone."""
    model = context.inputs["original"].model
    decoder = model.decoder(model.model_runner(judge.session))
    feed = {name: array[:_MAX_TEXTS] for name, array in next(_real_batches(context))[1].items()}
    whole, place = decoder.with_generated_text(feed), f"batch 0 of data.{options.data}"
    error = _compare(judge, whole, source(whole), place)
    prompts, settings = decoder.prefix(feed), decoder.settings
    most = min(_NEW_TOKENS, decoder.max_length // 2 - len(settings.forced))
    ours = decoder.generate(prompts, most)[GENERATED].tolist()
    # Frameworks differ in which of these they leave at either end of a text.
    marks = {-1, settings.start, *settings.stop, *(token for tokens in settings.forced for token in tokens)}
    for row, theirs in enumerate(cast("GeneratingRunner", source).continuation(prompts, most)):
        got, wanted = ([token for token in side if token not in marks] for side in (ours[row], theirs))
        if got[: len(wanted)] != wanted[: len(got)]:
            context.warnings.append(
                f"sample {row} of data.{options.data} continues as {got} here, and as {wanted} in the source. Either "
                "two tokens tie, or the model's own generation has rules beyond greedy choice"
            )
    context.describe("fidelity")
    context.notes |= {"error": error, "continuations": len(ours)}


def run(options: FidelityOptions, context: Context[ExportFacts]) -> None:
    from optimizer.frameworks import export_check, pooling, sample_batches

    facts, original = context.facts, context.inputs["original"]
    request = export.request_for(options.export, context)
    # An edit to a branch that tracing did not take leaves the export as it was, and makes it wrong.
    context.reusable = options.export.cache or not request.source.is_code
    source = frameworks.load(request, [tensor.name for tensor in original.inputs])
    if facts.pooling != "none":
        source = pooling.pooled_runner(source, facts.pooling, normalize=facts.normalize)
    program = export.open_program(original) if original.model.opaque else None
    judge = export_check.ExportChecker(original.folder / MODEL, options.export.tolerance, program)

    if original.model.generation:
        _check_generation(source, judge, options, context)
        return
    chosen, samples = sample_batches.choose(_real_batches(context)), CornerSamples()
    errors = []
    for number, feed in chosen:
        place = f"batch {number} of data.{options.data}"
        errors.append(_compare(judge, *_run_real(source, feed, place, context), place))
        samples.add(feed)
    corners = []
    for corner in samples.run(partial(_run_corner, source), context.profiles):
        if corner.caveat:
            context.warnings.append(f"the export was not checked at the corner {corner.label}, where the source fails")
        elif corner.feed is not None and corner.outputs is not None:
            errors.append(_compare(judge, corner.feed, list(corner.outputs.values()), f"the corner {corner.label}"))
            corners.append(corner.label)
    context.describe("fidelity")
    context.notes |= {"error": max(errors), "batches": len(chosen), "corners": corners}


PASS = Pass(
    FidelityOptions,
    run,
    takes=("original",),
    may_take=("profiles",),
    gives=("fidelity",),
    tools=("onnxruntime",),
    prepare=prepare,
    unkeyed=("data",),
    isolated=True,
    internal=True,
)
