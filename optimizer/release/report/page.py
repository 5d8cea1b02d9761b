"""`report.html`: the manifest as one self-contained page, verdict first. It has no script and loads nothing."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from pydantic import ValidationError

from optimizer.core.storage.records import Record
from optimizer.release.manifest import EngineEntry, Manifest
from optimizer.release.report import charts, samples, summary


class QuantizationNotes(Record):
    """What the report draws of the notes of a step that quantised."""

    ranges: list[charts.TensorHistogram]
    # Each layer's error, where it was measured.
    sensitivity: dict[str, float] | None = None


def _quantization(engine: EngineEntry, manifest: Manifest) -> QuantizationNotes | None:
    """Return the notes of the nearest step before the engine that has ranges. Notes of other forms are skipped."""
    steps = {step.id: step for step in manifest.steps}
    lineage = [step for step in manifest.steps if step.id == engine.id]
    for step in lineage:
        if "ranges" in step.notes:
            with suppress(ValidationError):
                return QuantizationNotes.model_validate(step.notes)
        lineage += [steps[need] for need in step.needs if steps[need] not in lineage]
    return None


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Compiling the templates would be a large part of a cached run.
        bytecode_cache=FileSystemBytecodeCache(),
    )
    environment.globals |= {"summary": summary, "charts": charts, "samples": samples, "zip": zip}
    return environment


def render(manifest: Manifest) -> str:
    engines = [(engine, _quantization(engine, manifest)) for engine in manifest.all_engines]
    return _templates().get_template("page.html").render(manifest=manifest, engines=engines)
