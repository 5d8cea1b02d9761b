"""Generating through `predict`, beside what users would run instead.

    python benchmarks/generation_jobs.py --data DIR --work DIR [--peers PYTHON] [--model FOLDER] [ROW ...]

The rows for a CPU are genai and long-form. The one for a GPU is gpu. A rate is of 128 tokens after a prompt of 7, from
text to text.
"""

import csv
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import measuring
import numpy as np
import soundfile
from contenders import compare, listing, run_rows, start
from job_peers import NEW_TOKENS
from workloads import write_recipe

from optimizer.runtime.metrics.error_rates import count_edits

SMOL, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-base"
PROMPT, TOKENS = "The history of the steam engine begins", ("tokens", NEW_TOKENS)


def _release(given: Namespace, name: str, **recipe: Any) -> Path:
    path = write_recipe(given.work / f"{name}.yaml", **recipe)
    (engine,) = measuring.optimize(path)[0]["engines"]
    print(f"{name}: {engine['precision']}, {engine['metrics']}, {engine['caveats']}", flush=True)
    return path.with_suffix("")


def smol_release(given: Namespace, name: str, lowering: list[Any], parity: Any, **more: Any) -> Path:
    files = {"calibration": ("train.txt", 32), "validation": ("test.txt", 32)}
    data = {
        role: {"text": given.data / "wikitext2" / file, "limit": limit, "max_length": 128, "batch_size": 4}
        for role, (file, limit) in files.items()
    }
    passes = ["simplify", "shapes", *lowering, "build", parity]
    return _release(given, name, model=given.model or f"hf://{SMOL}", data=data, passes=passes, **more)


def genai(given: Namespace) -> None:
    prompts = listing(given.work / "prompt.txt", [PROMPT], 1)
    for name, lowering, parity in (
        ("FP32", [], "parity"),
        ("INT4", ["calibrate", "int4"], {"parity": {"within": "25%"}}),
    ):
        release = smol_release(given, name, lowering, parity)
        folder = measuring.engine_of(release.with_suffix(".yaml")).folder
        peer = start("onnxruntime-genai, on the same engine", "genai_tokens", folder, prompts)
        compare(start(f"SmolLM2 {name}", "optimize_tokens", release, prompts), (peer, "0.95"), turns=21, unit=TOKENS)


def gpu(given: Namespace) -> None:
    release = smol_release(given, "FP16", ["calibrate", "fp16"], "parity", target="onnxruntime-cuda")
    if not (built := given.work / "builder").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOL, "-o", built, "-p", "fp16"]
        options = ["-c", given.work / "hub", "--extra_options", "enable_cuda_graph=true", "hf_token=false"]
        subprocess.run([*builder, "-e", "cuda", *options], check=True)
    for count, least in ((1, "0.92"), (8, "0.89"), (64, "0.83")):
        prompts = listing(given.work / "prompts.txt", [PROMPT], count)
        peers = [(start("A bare loop on the builder's graph", "bare_loop", built, prompts), least)]
        if count == 1:
            compiled = start("Transformers, compiled", "transformers_tokens", given.model or SMOL, prompts, given.peers)
            peers.append((compiled, "2"))
        ours = start(f"SmolLM2 FP16, {count} prompts", "optimize_tokens", release, prompts)
        compare(ours, *peers, turns=7, unit=TOKENS)


def long_form(given: Namespace) -> None:
    """All the clips as one recording. The first quarter of them has calibrated the engine."""
    clips = given.data / "speech"
    rows = list(csv.DictReader((clips / "metadata.csv").read_text().splitlines()))
    samples = np.concatenate([soundfile.read(clips / row["file_name"])[0] for row in rows])
    soundfile.write(recording := given.work / "joined.wav", samples, 16000)
    parts = {"calibration": [0, "25%"], "validation": ["25%", 1]}
    data = {role: {"audio": clips, "part": part, "batch_size": 2} for role, part in parts.items()}
    passes = ["simplify", "shapes", "calibrate", "int8", "build", "parity"]
    release = _release(given, "whisper-base", model=f"hf://{WHISPER}", data=data, passes=passes)
    items = listing(given.work / "recording.txt", [recording], 1)
    compare(
        start("whisper-base INT8", "optimize_speech", release, items),
        (start("faster-whisper INT8", "faster_whisper", WHISPER, items, given.peers), "1"),
        (start("Transformers FP32", "transformers_speech", WHISPER, items), ""),
        turns=1,
        unit=("seconds of speech", len(samples) / 16000),
    )
    words = " ".join(row["transcription"] for row in rows)
    edits = {
        path.suffixes[-2][1:]: count_edits(path.read_text(), words, "words")
        for path in sorted(given.work.glob("joined.wav.*.txt"))
    }
    measuring.print_table(
        [{"transcript": name, "WER, %": 100 * wrong / total} for name, (wrong, total) in edits.items()]
    )


def main() -> None:
    parser = measuring.arguments(__doc__, ["genai", "long-form"])
    parser.add_argument("--model", metavar="FOLDER", help="SmolLM2, for a host that cannot download it")
    run_rows(parser, globals())


if __name__ == "__main__":
    main()
