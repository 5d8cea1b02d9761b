"""The sabotage benchmark on its tiny networks: the default gates fail what costs accuracy, and pass what does not."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "sabotage.py"


def test_the_default_gates_fail_every_damaging_case_and_pass_the_harmless_ones(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT, "--work", tmp_path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    cases = [case for file in tmp_path.rglob("cases-*.json") for case in json.loads(file.read_text())]
    damaging = [case for case in cases if case["loss"] >= 0.03]
    assert len({case["model"] for case in damaging}) >= 10
    assert len({case["kind"] for case in damaging}) >= 8
    assert all(case["failed"] for case in damaging)
    assert not [case for case in cases if case["kind"] == "FP16" and case["failed"]]
    collapsed = [case for case in cases if case["collapsed"]]
    assert "silenced class" in {case["kind"] for case in collapsed}
    assert all("lost_classes" in case["failed"] for case in collapsed)
    assert not [case for case in cases if case["ordinary"] and case["loss"] < 0.01 and "lost_classes" in case["failed"]]
