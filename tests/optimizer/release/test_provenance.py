import json
import shutil
from base64 import b64decode

import jsonschema
import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

import optimizer
from optimizer import GateError, InputError
from optimizer.core.tensors import arrays
from optimizer.runtime import digests
from tests.support.keys import write_keys

KEYS = {"ed25519": ed25519.Ed25519PrivateKey.generate, "ecdsa": lambda: ec.generate_private_key(ec.SECP256R1())}


def rewrite(project, change):
    change(manifest := project.manifest())
    (project.out / "manifest.json").write_text(json.dumps(manifest))


def test_manifests_fit_the_published_schema(project):
    schema = json.loads(project.main("schema", "manifest")[1])
    passes = "[calibrate, int8, build, benchmark: {seconds: 0.1}, parity: {metrics: {top1: {max_drop: 1}}}, package]"
    assert project.run(passes) == project.manifest()
    jsonschema.validate(project.manifest(), schema)
    jsonschema.validate(project.fails(InputError, "nothing", "[fp16: {exclude: nothing}, build]").manifest, schema)
    assert not jsonschema.Draft202012Validator(schema).is_valid(project.manifest() | {"status": "fine"})


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda out: next(out.rglob("*.onnx")).write_bytes(b"x"), "model.onnx does not match"),
        (lambda out: (out / "report.html").write_text("all is well"), "report.html does not match"),
        (lambda out: next(out.glob("samples/*")).unlink(), "is missing"),
        (lambda out: (out / "engines" / ".extra").touch(), ".extra is not in the manifest"),
    ],
)
def test_verify_notices_changed_missing_and_added_files(project, harm, message):
    project.run("[build]")
    shutil.rmtree(project.cache)
    (project.folder / "model.onnx").unlink()
    assert project.main("verify", project.out, "--run")[0] == 0
    harm(project.out)
    code, _, errors = project.main("verify", project.out)
    assert (code, message in errors) == (1, True)


@pytest.mark.parametrize("kind", KEYS)
def test_a_signature_covers_the_manifest_and_another_library_accepts_it(project, kind):
    private, public = write_keys(project, key := KEYS[kind]())
    manifest = project.run("[build]", {"sign": private})
    assert project.main("verify", project.out, "--key", public)[0] == 0
    envelope = json.loads(next(project.out.glob("*.dsse.json")).read_text())
    statement = json.loads(b64decode(envelope["payload"]))
    assert statement == json.loads(project.main("attest", project.out)[1])
    assert {
        "name": manifest["engines"][0]["path"],
        "digest": {"sha256": manifest["engines"][0]["sha256"]},
    } in statement["subject"]
    theirs = SSlibKey.from_crypto(key.public_key(), envelope["signatures"][0]["keyid"])
    assert Envelope.from_dict(envelope).verify([theirs], 1)
    assert project.main("verify", project.out, "--key", write_keys(project, KEYS[kind](), "other")[1])[0] == 1
    rewrite(project, lambda m: m["engines"][0]["gates"].clear())
    assert "not what this key signed" in project.main("verify", project.out, "--key", public)[2]
    project.run(options={"unprotected": True})
    assert "no signature" in project.main("verify", project.out, "--key", public)[2]


def test_signing_later_with_an_encrypted_key_and_refusing_other_keys(project, monkeypatch):
    private, public = write_keys(project, KEYS["ed25519"](), encryption=serialization.BestAvailableEncryption(b"word"))
    project.run("[build]")
    assert "OPTIMIZE_KEY_PASSWORD" in project.main("sign", project.out, "--key", private)[2]
    monkeypatch.setenv("OPTIMIZE_KEY_PASSWORD", "word")
    assert project.main("sign", project.out, "--key", private)[0] == 0
    assert optimizer.verify(project.out, key=public)["status"] == "validated"
    project.fails(
        InputError, "not an Ed25519", options={"sign": write_keys(project, rsa.generate_private_key(65537, 2048))[0]}
    )


def test_replay_catches_other_outputs_and_names_another_runtime(project):
    path = project.out / project.run("[build]")["engines"][0]["samples"]
    rewrite(project, lambda m: m["engines"][0].update(runtime="onnxruntime 0.1"))
    before = digests.listing(project.out)
    assert "validated with onnxruntime 0.1" in project.main("verify", project.out, "--run")[2]
    assert digests.listing(project.out) == before
    feed, outputs, _ = arrays.read(path)
    with arrays.writing(path) as write:
        write(feed)
        write({"y": outputs["y"] * 1.1})
    rewrite(project, lambda m: m["files"].update({m["engines"][0]["samples"]: digests.of_file(path)}))
    with pytest.raises(GateError, match="differ from the validated ones"):
        optimizer.verify(project.out, run=True)


def test_verify_runs_no_code_from_the_folder(project):
    project.run("[build]")
    project.file("own.py", "raise SystemExit(open(__file__ + '.ran', 'w'))\ndef f(): ...\n")
    gate = {"step": "parity", "pass": "parity", "inputs": {}, "options": {"postprocess": "../own.py:f"}}
    rewrite(project, lambda m: m["engines"][0].update(deferred=[gate]))
    assert project.main("verify", project.out, "--run")[0] != 0
    assert not (project.folder / "own.py.ran").exists()
    rewrite(project, lambda m: m["engines"][0].update(backend="tensorrt", settings={"version_compatible": True}))
    assert "--trust-code" in project.main("verify", project.out, "--run")[2]


def test_load_checks_digests_and_inputs(project):
    path = project.run("[build]")["engines"][0]["path"]
    with optimizer.load(project.out) as engine:
        for feed, message in (
            ({"X": project.samples["x"]}, "Did you mean `x`"),
            ({"x": np.zeros((1, 3, 16, 16))}, "given float64"),
            ({"x": np.zeros((3, 16, 16), np.float32)}, r"given float32, \[3, 16, 16\]"),
        ):
            with pytest.raises(InputError, match=message):
                engine.run(feed)
    (project.out / path).write_bytes(b"other")
    with pytest.raises(GateError, match="does not match"):
        optimizer.load(project.out)
