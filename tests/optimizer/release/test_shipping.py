"""OCI artifacts, OpenSSF signatures and encryption, each against the tool that others would use."""

import base64
import json
import socket
import subprocess
import tempfile
from pathlib import Path

import model_signing
import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import optimizer
from optimizer import GateError, InputError
from optimizer.runtime import digests
from tests.support import raw
from tests.support.keys import write_keys
from tests.support.programs import free_ports, serving, tool, wait_for

OCI = "[build, package: {format: oci}]"
SECRET = "0123456789abcdef" * 4


def check_model_signature(folder, public):
    model_signing.verifying.Config().use_elliptic_key_verifier(public_key=public).verify(folder, folder / "model.sig")


@pytest.mark.parametrize("curve", [ec.SECP256R1, ec.SECP384R1, ec.SECP521R1])
def test_the_model_signing_package_accepts_our_signature(project, curve):
    private, public = write_keys(project, ec.generate_private_key(curve()))
    project.run(OCI, {"sign": private})
    check_model_signature(project.out, public)
    optimizer.verify(project.out, key=public)
    (project.out / "report.html").write_text("all is well")
    with pytest.raises(ValueError, match="mismatch"):
        check_model_signature(project.out, public)


def test_signing_again_replaces_every_signature(project):
    private, public = write_keys(project, ec.generate_private_key(ec.SECP256R1()))
    other, other_public = write_keys(project, ed25519.Ed25519PrivateKey.generate(), "other")
    project.run(OCI)
    assert project.main("sign", project.out, "--key", private)[0] == 0
    optimizer.verify(project.out / "oci", key=public)
    bundle = (project.out / "model.sig").read_bytes()
    assert project.main("sign", project.out, "--key", other)[0] == 0
    optimizer.verify(project.out, key=other_public)
    (project.out / "model.sig").write_bytes(bundle)
    with pytest.raises(GateError, match=r"model\.sig is not what this key signed"):
        optimizer.verify(project.out, key=other_public)


def test_an_envelope_may_be_in_url_safe_base64(project):
    private, public = write_keys(project, ed25519.Ed25519PrivateKey.generate())
    project.run("[build]", {"sign": private})
    path = next(project.out.glob("*.dsse.json"))
    envelope = json.loads(path.read_text())
    for holder, key in ((envelope, "payload"), (envelope["signatures"][0], "sig")):
        holder[key] = base64.urlsafe_b64encode(base64.b64decode(holder[key])).decode().rstrip("=")
    path.write_text(json.dumps(envelope))
    assert optimizer.verify(project.out, key=public)["status"] == "validated"


def test_an_artifact_goes_through_a_registry_and_still_verifies(project):
    skopeo, (port,) = tool("skopeo"), free_ports(1)
    private, public = write_keys(project, ec.generate_private_key(ec.SECP256R1()))
    manifest = project.run(OCI, {"sign": private})
    settings = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(project.folder / "registry")}}}
    settings = project.file("registry.yml", json.dumps(settings | {"http": {"addr": f"127.0.0.1:{port}"}}))
    layout, pulled, remote = (
        project.out / manifest["packages"][0]["path"],
        project.folder / "pulled",
        f"docker://127.0.0.1:{port}/models/cnn:1",
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with serving([tool("docker-registry"), "serve", settings], project.folder / "registry.log"):
        wait_for(listens)
        subprocess.run([skopeo, "copy", "--dest-tls-verify=false", f"oci:{layout}", remote], check=True)
        stored = subprocess.check_output([skopeo, "inspect", "--raw", "--tls-verify=false", remote])
        subprocess.run([skopeo, "copy", "--src-tls-verify=false", remote, f"oci:{pulled}:1"], check=True)
    assert json.loads(stored)["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    assert project.main("verify", pulled, "--key", public, "--run")[0] == 0
    with optimizer.load(pulled) as engine:
        np.testing.assert_allclose(engine.run(project.samples)["y"], project.expected["y"], atol=1e-4)
    dockerfile = next(layout.glob("*/Dockerfile"))
    assert "COPY models /models" in dockerfile.read_text()
    assert (dockerfile.parent / "models/recipe/config.pbtxt").exists()
    for folder in (pulled, layout):
        (folder / "blobs/sha256" / manifest["engines"][0]["sha256"]).write_bytes(b"other weights")
    assert [project.main("verify", folder)[0] for folder in (pulled, project.out)] == [1, 1]
    project.run("[build]", {"unprotected": True})
    assert not layout.exists()


@pytest.fixture
def key(project):
    return project.file("release.key", f"{SECRET.upper()}\r\n".encode("utf-16"))


def test_an_encrypted_engine_may_have_its_weights_in_a_file_of_their_own(project, key, monkeypatch):
    monkeypatch.setattr("calibration.graphs.graph._SINGLE_FILE_LIMIT", 0)
    monkeypatch.setattr("calibration.graphs.graph._INLINE_BYTES", 64)
    manifest = project.run("[build: {validate: deferred}]", {"encrypt": key}, target="onnxruntime-cuda")
    assert any(name.endswith(".data") for name in manifest["engines"][0]["files"])
    # The engine is an ONNX file, so the CPU can stand for the GPU that it was built for.
    manifest["engines"][0]["backend"] = "onnxruntime-cpu"
    (project.out / "manifest.json").write_text(json.dumps(manifest))
    optimizer.verify(project.out, run=True, out=(promoted := project.folder / "promoted"), decrypt=key)
    with optimizer.load(promoted, key=key) as loaded:
        np.testing.assert_allclose(loaded.run(project.samples)["y"], project.expected["y"], atol=1e-3)


@pytest.mark.parametrize("target", ["onnxruntime-cpu", "openvino", "litert"])
def test_an_encrypted_release_holds_nothing_in_clear_and_loads_with_its_key(project, key, target, monkeypatch):
    plain = project.run(OCI, target=target)["engines"][0]
    clear = {
        digests.of_file(project.out / name) for name in (*plain["files"], plain["samples"]) if "tasks/" not in name
    }
    engine = project.run(OCI, {"encrypt": key}, target=target)["engines"][0]
    assert clear.isdisjoint(digests.listing(project.out).values())
    stored = (project.out / engine["path"]).read_bytes()
    opened = AESGCM(bytes.fromhex(SECRET)).decrypt(stored[16:28], stored[28:], engine["path"].encode())
    assert digests.of_bytes(opened) == plain["sha256"]
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=project.folder))
    with optimizer.load(project.out, key=key) as loaded:
        assert not list(Path(tempfile.gettempdir()).glob("optimize-*"))
        np.testing.assert_allclose(loaded.run(project.samples)["y"], project.expected["y"], atol=1e-3)


def test_verify_needs_the_key_only_to_run(isolated, key):
    isolated.run("[build]", {"encrypt": key})
    wrong = isolated.file("wrong.key", "f" * 64)
    assert isolated.main("verify", isolated.out)[0] == 0
    assert isolated.main("verify", isolated.out, "--run", "--decrypt", key)[0] == 0
    assert "is encrypted" in isolated.main("verify", isolated.out, "--run")[2]
    assert "wrong key" in isolated.main("verify", isolated.out, "--run", "--decrypt", wrong)[2]


def test_a_changed_byte_is_found_even_where_the_manifest_is_changed_to_match(project, key):
    engine = project.run("[build]", {"encrypt": key})["engines"][0]
    path, manifest = project.out / engine["path"], project.out / "manifest.json"
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)
    with pytest.raises(GateError, match="does not match its digest"):
        optimizer.load(project.out, key=key)
    manifest.write_text(manifest.read_text().replace(engine["sha256"], digests.of_bytes(content)))
    with pytest.raises(GateError, match="changed after it was encrypted"):
        optimizer.load(project.out, key=key)


def test_an_encrypted_release_shows_no_samples_and_serves_as_a_baseline(project, key):
    data = raw.use_moods(project)
    project.run("[fp16, build]", {"encrypt": key}, data=data)
    assert "reviews.csv:" not in (project.out / "manifest.json").read_text() + (project.out / "report.html").read_text()
    assert '"glad"' in project.main("predict", project.out, "good", "--decrypt", key)[1]
    production = project.out.rename(project.folder / "production")
    assert (
        project.gates(project.run(options={"encrypt": key, "baseline": production}))["baseline_slowdown"]["value"] == 0
    )
    project.fails(InputError, "baseline is encrypted", options={"baseline": production, "unprotected": True})


def test_what_cannot_be_encrypted_is_refused(project, key):
    project.fails(InputError, "in clear", "[build, package]", {"encrypt": key})
    project.fails(InputError, "64 hex digits", "[build]", {"encrypt": project.file("short.key", "abc")})
    assert SECRET not in str(project.fails(InputError, "cannot be read", "[build]", {"encrypt": SECRET}))
