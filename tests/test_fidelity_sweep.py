"""A sample of the sweep in `benchmarks/fidelity.py`: releases against their libraries, on items that they never saw."""

import json
import subprocess
import sys

import pytest

from tests.support.project import ROOT

SAMPLES = {
    "transformers": (["TextNet", "PPLCNet", "hubert", "poolformer"], ["Qwen2VL", "Cosmos3Edge"]),
    "sentence": (["several modes", "Dense, with GELU and a residual", "a prompt that is not pooled", "Tanh"], ["BoW"]),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_is_right_or_refused_by_name(tmp_path, sample):
    right, refused = SAMPLES[sample]
    command = [sys.executable, ROOT / "benchmarks" / "fidelity.py", "--work", tmp_path, *right, *refused]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [json.loads(path.read_text()) for path in tmp_path.glob("*/outcome.json")]
    wanted = {(name, "right") for name in right} | {(name, "refused") for name in refused}
    assert {(row["name"], row["outcome"]) for row in rows} == wanted, done.stdout + done.stderr
    assert all(".json" in row["detail"] for row in rows if row["outcome"] == "refused")
