"""The passes that the manual offers as examples, installed as a third party's would be."""

import json
import shutil
import zlib

import onnx
import pytest

from tests.support.pages import blocks
from tests.support.project import ROOT


def example(containing):
    """The one Python block of the page on passes that holds this text."""
    (code,) = [
        text for language, text in blocks("docs/writing-a-pass.md") if language == "python" and containing in text
    ]
    return code


def run(project, passes, **top):
    """The exit code and the manifest of a run that can import the passes in `plugins/`."""
    done = project.write(passes, **top).spawn("--json", env=project.environment(project.folder / "plugins"))
    assert done.returncode in (0, 1), done.stderr
    return done.returncode, json.loads(done.stdout)


def test_the_size_gate_counts_the_weights_of_an_openvino_engine(isolated):
    plugins = shutil.copytree(ROOT / "examples" / "custom-pass", isolated.folder / "plugins")
    isolated.register(plugins, size="size_gate:PASS")
    code, manifest = run(isolated, "[build, size: {max_kb: 1000}]", target="openvino")
    kb = {path.suffix: len(zlib.compress(path.read_bytes())) / 1000 for path in isolated.out.glob("engines/*/*")}
    assert code == 0
    assert isolated.gates(manifest)["download_kb"]["value"] == pytest.approx(kb[".xml"] + kb[".bin"])

    room_for_the_graph_alone = kb[".xml"] + kb[".bin"] / 2
    code, manifest = run(isolated, f"[build, size: {{max_kb: {room_for_the_graph_alone}}}]", target="openvino")
    assert code == 1 and not isolated.gates(manifest)["download_kb"]["passed"]


def test_a_gate_runs_its_engine_and_is_judged_again_without_running(isolated):
    plugins = isolated.file("plugins/unsure.py", example("open_engine")).parent
    isolated.register(plugins, unsure="unsure:PASS")
    # Exactly a quarter of the 64 samples have their two best logits closer than `gap`.
    gaps = sorted(sorted(row)[-1] - sorted(row)[-2] for row in isolated.expected["y"].tolist())
    gap = (gaps[15] + gaps[16]) / 2

    code, manifest = run(isolated, f"[build, unsure: {{gap: {gap}, max_share: 30%}}]")
    assert code == 0 and isolated.gates(manifest)["unsure"]["value"] == 0.25

    code, manifest = run(isolated, f"[build, unsure: {{gap: {gap}, max_share: 20%}}]")
    assert code == 1 and "`max_share: 0.2500` would have passed" in isolated.gates(manifest)["unsure"]["message"]
    assert "unsure" not in isolated.ran(manifest)


def test_passes_change_the_model_from_their_options_and_their_typed_facts(isolated):
    isolated.file("plugins/stamp.py", example("StampOptions"))
    isolated.file("plugins/origin.py", example("Context[Facts]"))
    isolated.register(isolated.folder / "plugins", stamp="stamp:PASS", origin="origin:PASS")
    code, manifest = run(isolated, "[stamp: {team: vision}, origin, build]", name="shop")
    stamped = {
        entry.key: entry.value for entry in onnx.load(isolated.out / manifest["engines"][0]["path"]).metadata_props
    }
    assert code == 0 and (stamped["team"], stamped["recipe"]) == ("vision", "shop")
