"""A manifest's engines in a few words each, for the closing table and the report."""

from collections.abc import Mapping

from optimizer.backends.timing import ENGINE, Benchmark
from optimizer.release.manifest import EngineEntry, FidelityEntry, GateEntry, Manifest

COLUMNS = ("Engine", "Size", "Precision", "Accuracy", "Latency", "Job", "Judge", "Verdict")
GATE_COLUMNS = ("Step", "Gate", "Value", "Interval", "Threshold", "Result")
# In each, the one that says most of a model comes first.
_TASK_SCORES = (
    *("stage_f1", "top1", "f1", "nmse", "mask_map", "keypoint_map", "oriented_map", "map", "mean_iou", "ndcg"),
    *("entity_f1", "answer_f1", "wer", "cer", "exact_match", "text_recall", "perplexity", "spearman"),
    *("stage_agreement", "mask_overlap", "keypoint_similarity", "polygon_iou"),
    *("box_agreement", "box_recall", "mask_iou", "mask_agreement", "neighbour_recall", "order_agreement"),
    *("entity_agreement", "answer_agreement", "transcript_error", "label_agreement", "token_agreement"),
    "polygon_recall",
)
_TENSOR_SCORES = ("agreement", "decisions", "cosine", "scaled_error")
SCORES = (*_TASK_SCORES, *_TENSOR_SCORES)
_SCORES_SHOWN = 2
_SHARES = ("top1", "top5", "agreement", "decisions", "allclose")


def figure(value: float) -> str:
    """Format a number to three significant digits, with no exponent for the thousands."""
    return f"{float(f'{value:.3g}'):g}"


def format_size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{figure(count / factor)} {unit}"
    return f"{figure(count)} B"


def format_shares(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {share:.1%}".replace(".0%", "%") for name, share in ranked if share >= 0.0005) or "-"


def _format_score(gate: GateEntry) -> str:
    name = gate.name.replace("top1", "top-1").replace("top5", "top-5")
    if gate.value is None:
        return f"{name} -"
    before = gate.to_json().get("reference")
    if gate.metric in _SHARES:
        return f"{name} {gate.value:.1%}" + ("" if before is None else f" ({100 * (gate.value - before):+.1f})")
    digits = f"{gate.value:.5f}" if gate.metric == "cosine" else f"{gate.value:.4g}"
    return f"{name} {digits}" + ("" if before is None else f" ({gate.value - before:+.4f})")


def _format_accuracy(engine: EngineEntry) -> str:
    """Return the gated metrics to show: those that failed, then those that say most."""
    scores: tuple[str, ...] = SCORES
    if not any(gate.metric in _TASK_SCORES for gate in engine.gates):
        # A third party's task has metrics of its own, which say more than any distance between tensors.
        own = (name for name in engine.metrics if name not in (*SCORES, "relative_error", "kl"))
        scores = (*own, *SCORES)

    def rank(gate: GateEntry) -> tuple[bool, bool, int]:
        known = scores.index(gate.metric) if gate.metric in scores else len(scores)
        return gate.passed, gate.name.startswith("baseline_"), -1 if gate.metric == "custom" else known

    gated = sorted((gate for gate in engine.gates if gate.metric and gate.slice is None), key=rank)
    shown = {gate.name: gate for gate in gated}
    return ", ".join(map(_format_score, list(shown.values())[:_SCORES_SHOWN])) or "-"


def _format_latency(benchmark: Benchmark | None) -> str:
    if benchmark is None:
        return "-"
    text = f"{figure(benchmark.times.p50_ms)} ms / {benchmark.batch}"
    if benchmark.first_token_ms and benchmark.tokens_per_second:
        text = f"{figure(benchmark.first_token_ms)} ms, then {figure(benchmark.tokens_per_second)} tokens/s"
    if benchmark.speedup:
        text += f", {benchmark.speedup:.2f}x FP32"
    return text


def _format_job(benchmark: Benchmark | None) -> str:
    if benchmark is None or benchmark.items_per_second is None:
        return "-"
    bound = f", bound by {benchmark.bottleneck}" if benchmark.bottleneck else ""
    return f"{figure(benchmark.items_per_second)} items/s{bound}"


def job_remark(engine: EngineEntry) -> str | None:
    """Return a sentence on what limits the engine's job, if the engine does not."""
    if not (engine.benchmark and (stage := engine.benchmark.bottleneck)):
        return None
    shares = engine.benchmark.stages
    found = f"the engine is not the bottleneck: it takes {shares[ENGINE]:.0%} of the job's time"
    found += f", and {stage} {shares[stage]:.0%}"
    return found if engine.job else f"{found}. Add `tune` before `benchmark`"


def _row(engine: EngineEntry, judge: str, verdict: str) -> tuple[str, ...]:
    precision = format_shares(engine.precision)
    accuracy, latency = _format_accuracy(engine), _format_latency(engine.benchmark)
    return (
        engine.id,
        format_size(engine.bytes),
        precision,
        accuracy,
        latency,
        _format_job(engine.benchmark),
        judge,
        verdict,
    )


def rows(manifest: Manifest) -> list[tuple[str, ...]]:
    """Return a row of `COLUMNS` for each engine."""
    judged = {None: manifest.fidelity} | {stage.name: stage.fidelity for stage in manifest.stages}
    judges = {stage: (entry.judge or "nobody") if entry else "-" for stage, entry in judged.items()}
    found = [_row(engine, judges[engine.stage], engine.status) for engine in manifest.engines]
    for engine in manifest.rejected:
        if isinstance(engine, EngineEntry):
            verdict = "not selected" if engine.status == "validated" else "failed, not selected"
            found.append(_row(engine, judges[engine.stage], verdict))
        else:
            found.append((engine.id, "-", "-", "-", "-", "-", "-", "not built"))
    return found


def _format_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.6g}"


def gate_row(gate: GateEntry) -> tuple[str, ...]:
    """Return a gate as a row of `GATE_COLUMNS`."""
    name = gate.name if gate.slice is None else f"{gate.name} (worst: {gate.slice})"
    interval = " to ".join(map(_format_number, gate.interval or ()))
    if interval and gate.confidence:
        interval += f" ({100 * gate.confidence:g}%)"
    limit = f"{'at least' if gate.bound == 'min' else 'at most'} {_format_number(gate.threshold)}"
    if gate.judged_on == "bound":
        limit += " for the interval"
    result = "passed" if gate.passed else "failed"
    return gate.step.partition("@")[0], name, _format_number(gate.value), interval, limit, result


def figures(engine: EngineEntry) -> dict[str, float]:
    """Return every number of an engine that is worth following from release to release."""
    found: dict[str, float | None] = {"bytes": engine.bytes, **engine.metrics}
    found |= {f"{name}_share": share for name, share in engine.precision.items()}
    for gate in (gate for gate in engine.gates if gate.metric):
        # A gate against the baseline has this engine's own score as its value.
        if (name := gate.name.removeprefix("baseline_")) == gate.name or name not in found:
            found[name] = gate.value
    if timed := engine.benchmark:
        times = timed.times
        found |= {"latency_ms": times.p50_ms, "p99_ms": times.p99_ms, "throughput": times.throughput}
        found |= {"batch": timed.batch, "speedup": timed.speedup, "memory_mb": timed.memory_mb}
        found |= {"items_per_second": timed.items_per_second}
    return {name: value for name, value in found.items() if value is not None}


def _judgement(entry: FidelityEntry) -> str:
    found = [f"no library judged the job, since {entry.reason}"]
    if entry.stages:
        stages = " and ".join(f"the {stage} of {count} items" for stage, count in entry.stages.items())
        found = [f"{entry.judge} {entry.version} agrees on {stages}"]
    if entry.harmless:
        found.append(f"not obeyed, and without effect there: {', '.join(entry.harmless)}")
    if score := entry.labels:
        scores = f"{score['metric']} is {score['value']:.3g}, and {score['chance']:.3g} by chance"
        found.append(f"on {score['samples']} labelled samples, FP32's {scores}")
    return f"fidelity: {'; '.join(found)}"


def remarks(manifest: Manifest) -> list[str]:
    """Return the lines that the user should be told besides the table."""
    lines = [f"auto chose {target.backend}: {target.reason}" for target in manifest.targets if target.reason]
    lines += [_judgement(manifest.fidelity)] if manifest.fidelity and not manifest.stages else []
    lines += [f"{stage.name}: {_judgement(stage.fidelity)}" for stage in manifest.stages if stage.fidelity]
    lines += [f"{step.id}: {step.notes['remark']}" for step in manifest.steps if "remark" in step.notes]
    lines += [f"warning: {warning}" for warning in manifest.warnings]
    for engine in manifest.engines:
        lines += [f"warning: {engine.id}: {caveat}" for caveat in engine.caveats]
        lines += [f"{engine.id}: {remark}"] if (remark := job_remark(engine)) else []
    candidates = [*manifest.engines, *manifest.rejected]
    return lines + [f"{engine.id}: {engine.selection}" for engine in candidates if engine.selection]


def time_by_kind(engine: EngineEntry) -> dict[str, float]:
    totals: dict[str, float] = {}
    for layer in engine.profile:
        totals[layer.kind or "other"] = totals.get(layer.kind or "other", 0) + layer.ms
    return totals
