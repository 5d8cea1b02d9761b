import json
import subprocess
import sys

GATE = """
from optimizer.api import Gate, InputPath, Options, Pass, Verdict

class CountOptions(Options):
    factor: int = 1
    cap: int | None = 2
    token: str = ""
    most: float = 100
    notes: InputPath | None = None
    measured: dict = {}

def run(options, context):
    context.describe("gate", count=min(options.factor, options.cap or options.factor))

def judge(options, artifacts):
    return Verdict([Gate.limit("count", artifacts["gate"].meta["count"], "max", options.most)], options.measured)

PASS = Pass(
    CountOptions, run, takes=("engine",), gives=("gate",), judge=judge, unkeyed=("most", "notes"), replayable=True
)
"""


def install(project):
    folder = project.file("plugin/count_gate.py", GATE).parent
    project.register(folder, count="count_gate:PASS")
    return project.environment(folder)


def test_a_verdict_sets_measurements_and_its_own_keys_and_nothing_else(project):
    refused = {"status": "unvalidated", "sha256": "0" * 64, "path": "elsewhere", "gates": [], "benchmark": "fast"}
    measured = refused | {"metrics": {"wer": 0.25}, "licence": {"name": "MIT"}, "signature": "mine"}
    project.write(f"[build, parity, count: {json.dumps({'measured': measured})}]")
    done = project.spawn(env=install(project))
    assert done.returncode == 0, done.stderr
    (engine,) = project.manifest()["engines"]
    assert {key: engine[key] for key in measured if key not in refused} == {
        "metrics": {"wer": 0.25},
        "licence": {"name": "MIT"},
        "signature": "mine",
    }
    for key, value in refused.items():
        assert engine.get(key) != value
        assert any(f"`{key}`" in caveat and caveat in done.stderr for caveat in engine["caveats"])
    assert project.main("verify", project.out)[0] == 0


def test_a_deferred_gate_is_replayed_with_all_its_options(project):
    environment = install(project) | {"TOKEN": "open-sesame"}
    options = "{factor: 7, cap: null, most: 5, notes: model.onnx, token: '${env:TOKEN}'}"
    project.write(f"[build: {{validate: deferred}}, count: {options}]", target="onnxruntime-cuda")
    done = project.spawn(env=environment)
    assert done.returncode == 0, done.stderr
    manifest = project.manifest()
    (stored,) = (gate["options"] for gate in manifest["engines"][0]["deferred"] if gate["pass"] == "count")
    assert stored == {"factor": 7, "cap": None, "most": 5, "token": "${env:TOKEN}", "measured": {}}
    # The engine is an ONNX file, so the CPU can stand for the GPU that it was built for.
    manifest["engines"][0]["backend"] = "onnxruntime-cpu"
    (project.out / "manifest.json").write_text(json.dumps(manifest))
    command = [sys.executable, "-m", "optimizer", "verify", project.out, "--run", "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, "count is 7, and must be at most 5" in done.stderr) == (1, True), done.stderr
    replayed = json.loads(done.stdout)
    assert project.gates(replayed)["top1"]["passed"]
    assert "deferred" not in replayed["engines"][0]
    assert "reason" not in project.step(replayed, "count")
