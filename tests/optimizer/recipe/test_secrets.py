import json
from urllib.parse import quote, quote_plus

import pytest

from optimizer.recipe.secrets import Secrets

KEY = "-----BEGIN KEY-----\nS3CR3T/BODY+é\\'\"x\n-----END KEY-----"


def secrets_of(monkeypatch, **values):
    secrets = Secrets()
    for name, value in values.items():
        monkeypatch.setenv(name, value)
        secrets.take(name)
    return secrets


def written(*folders):
    return b"".join(path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "spell",
    [repr, ascii, json.dumps, quote, quote_plus, str.lower, str.encode, lambda key: repr(json.dumps(key.split("\n")))],
)
def test_a_secret_is_hidden_however_it_is_spelt(monkeypatch, spell):
    secrets = secrets_of(monkeypatch, KEY=KEY)
    shown = secrets.redact({f"{spell(KEY)}": [f"rejected {spell(KEY)}"]})
    assert "s3cr3t" not in str(shown).lower()
    assert "${env:KEY}" in str(shown)
    assert secrets.redact(shown) == shown


def test_short_numbers_leave_other_numbers_and_digests_alone(monkeypatch):
    secrets = secrets_of(monkeypatch, A="8", B="1", C="1234")
    same = {"samples": 8, "passed": True, "sha256": "1234" * 16, "text": "8 of 912345, 0.1234"}
    assert secrets.redact(same) == same
    assert secrets.redact(["seed 1234.", 1234]) == ["seed ${env:C}.", "${env:C}"]


def test_options_are_hidden_by_their_place_whatever_they_became(project, monkeypatch):
    (project.folder / "validation.npz").rename(project.folder / "client-acme.npz")
    file = str(project.folder / "client-acme.npz")
    secrets_of(monkeypatch, SEED="91827364", SIZE="8", HOW="MSE", LEAST="0.91357", FILE=file)
    validation = {"npz": "${env:FILE}", "seed": "${env:SEED}", "batch_size": "${env:SIZE}"}
    data = {"calibration": {"npz": "calibration.npz", "batch_size": 8}, "validation": validation}
    passes = "[calibrate, int8: {method: '${env:HOW}'}, build, parity: {metrics: {cosine: {min: '${env:LEAST}'}}}]"
    manifest = project.run(passes, data=data)
    assert validation.items() <= manifest["data"]["validation"]["options"].items()
    assert manifest["data"]["calibration"]["options"]["batch_size"] == 8
    assert project.step(manifest, "int8")["options"]["method"] == "${env:HOW}"
    content = written(project.out, project.cache)
    assert [
        secret for secret in (b"91827364", b": 0.91357,", b"acme", "acme".encode("utf-32-le")) if secret in content
    ] == []
    assert project.main("verify", project.out, "--run")[0] == 0
    assert not project.ran(project.run())


def test_an_escaped_secret_reaches_no_report_of_a_failure(project, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    project.file("load.py", "def load_data(key):\n    print(key.encode())\n    raise PermissionError(repr(key))\n")
    project.write("[build]", data={"validation": {"loader": "load.py", "args": {"key": "${env:KEY}"}}})
    done = project.spawn("--junit", project.folder / "junit.xml", "--summary", project.folder / "summary.md")
    assert (done.returncode, "${env:KEY}" in done.stderr) == (2, True)
    assert b"S3CR3T" not in written(project.folder) + done.stderr.encode()


def test_a_deferred_gate_reads_its_secrets_where_it_runs(project, monkeypatch):
    monkeypatch.setenv("LEAST", "0.91357")
    passes = "[build: {validate: deferred}, parity: {metrics: {cosine: {min: '${env:LEAST}'}}}]"
    manifest = project.run(passes, target="onnxruntime-cuda")
    assert "0.91357" not in json.dumps(manifest)
    # The engine is an ONNX file, so the CPU can stand for the GPU that it was built for.
    manifest["engines"][0]["backend"] = "onnxruntime-cpu"
    (project.out / "manifest.json").write_text(json.dumps(manifest))
    code, output, errors = project.main("verify", project.out, "--run", "--json")
    assert (code, "0.91357" in output) == (0, False), errors
    monkeypatch.delenv("LEAST")
    code, _, errors = project.main("verify", project.out, "--run")
    assert (code, "Set LEAST in the environment" in errors) == (2, True)
