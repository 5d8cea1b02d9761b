"""A release holds none of the user's data, and loses no protection by oversight."""

import json

import numpy as np
import onnx
import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from onnx import numpy_helper

import optimizer
from optimizer import GateError, InputError
from optimizer.core.tensors import arrays
from optimizer.core.tensors.comparison import distance
from optimizer.core.tensors.made_up import made_up_samples
from optimizer.runtime import digests
from tests.support import graphs, raw
from tests.support.keys import write_keys

# A JPEG's start in base64, and a sample's name.
PRIVATE = (b"/9j/4", b"green/")


def holders(folder):
    return [path for path in folder.rglob("*") if path.is_file() and any(mark in path.read_bytes() for mark in PRIVATE)]


def stored_inputs(project, manifest):
    return next(arrays.read(project.out / manifest["engines"][0]["samples"]))


@pytest.fixture
def photos(project):
    raw.save_colour_model(project)
    raw.write_colours(project)
    data = raw.colour_data()
    return project.write("[calibrate: {data: validation}, int8, build, parity, package: {format: oci}]", data=data)


def test_samples_are_only_in_the_report_beside_the_release(photos):
    code, _, errors = photos.main("run", photos.path, "--out", photos.out, "--cache-dir", photos.cache)
    assert (code, "out.samples.html" in errors) == (0, True), errors
    assert not holders(photos.out)
    changed = photos.manifest()["engines"][0]["changed"]
    assert {key for sample in changed for key, value in sample.items() if value is not None} == {"index", "error"}
    assert all(mark in (photos.folder / "out.samples.html").read_bytes() for mark in PRIVATE)
    photos.run(options={"encrypt": photos.file("key", "5a" * 32)})
    assert not (photos.folder / "out.samples.html").exists()


def test_a_file_of_the_users_is_not_replaced_by_the_report(photos):
    own = photos.file("out.samples.html", "mine")
    photos.run()
    assert own.read_text() == "mine"


def test_store_samples_opts_in(photos):
    photos.path.write_text(photos.path.read_text() + "store_samples: true")
    photos.run()
    assert photos.out / "report.html" in holders(photos.out)


@pytest.mark.parametrize(("model", "samples"), [(graphs.cnn, graphs.images), (graphs.transformer, graphs.tokens)])
def test_made_up_inputs_owe_nothing_to_a_sample_and_catch_a_wrong_engine(project, model, samples):
    project.use(model(), samples)
    real = stored_inputs(project, project.run("[build]", store_samples=True))
    assert all(np.array_equal(array, project.samples[name][:8]) for name, array in real.items())
    first = stored_inputs(project, project.run("[build]"))
    np.savez(project.folder / "validation.npz", **{name: a[7::-1] for name, a in project.samples.items()})
    second = stored_inputs(project, manifest := project.run("[build]", data={"validation": {"npz": "validation.npz"}}))
    assert all(
        np.array_equal(first[name], second[name]) and not np.array_equal(first[name], real[name]) for name in real
    )
    assert optimizer.verify(project.out, run=True)["status"] == "validated"
    engine = manifest["engines"][0]
    wrong = onnx.load(path := project.out / engine["path"])
    weights = max(wrong.graph.initializer, key=lambda each: np.prod(each.dims))
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * np.float32(1.1), weights.name))
    onnx.save(wrong, path)
    (project.out / "manifest.json").write_text(json.dumps(manifest).replace(engine["sha256"], digests.of_file(path)))
    with pytest.raises(GateError, match="differ from the validated ones"):
        optimizer.verify(project.out, run=True)


def test_made_up_inputs_that_move_nothing_are_said_to_prove_little(project):
    net = graphs.Net()
    model = net.model(y=net.op("Relu", net.op("Sub", net.input("x", ["batch", 4]), 1e6)))
    manifest = project.use(model, lambda count, seed: {"x": np.ones((count, 4), np.float32)}).run(
        "[build]", task="none"
    )
    assert any("`verify --run` proves little" in caveat for caveat in manifest["engines"][0]["caveats"])


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_promoted_release_keeps_made_up_inputs_alone(photos, encrypted):
    key = photos.file("key", "5a" * 32) if encrypted else None
    passes = "[fp16, build: {validate: deferred}]"
    manifest = photos.run(passes, {"encrypt": key}, data=raw.colour_data(), target="onnxruntime-cuda")
    # The engine is an ONNX file, so the CPU can stand for the GPU that it was built for.
    manifest["engines"][0]["backend"] = "onnxruntime-cpu"
    (photos.out / "manifest.json").write_text(json.dumps(manifest))
    optimizer.verify(photos.out, run=True, out=(promoted := photos.folder / "promoted"), decrypt=key)
    assert not holders(promoted)
    replayed = optimizer.verify(promoted, run=True, decrypt=key)["engines"][0]
    assert (replayed["gates"][-1]["name"], "no samples" in str(replayed["caveats"])) == ("replay", False)


@pytest.mark.parametrize("flag", ["sign", "encrypt"])
def test_a_protected_release_is_not_replaced_by_a_bare_one(project, flag):
    key = (
        write_keys(project, ed25519.Ed25519PrivateKey.generate())[0]
        if flag == "sign"
        else project.file("key", "5a" * 32)
    )
    project.run("[build]", {flag: key})
    before, command = digests.listing(project.out), ("run", project.path, "--out", project.out)
    code, _, errors = project.main(*command)
    assert (code, f"--{flag}, or pass --unprotected" in errors, "started" in errors) == (2, True, False)
    project.run(options={"out": (bare := project.folder / "bare")})
    with pytest.raises(InputError, match="--unprotected"):
        optimizer.verify(bare, run=True, out=project.out)
    assert digests.listing(project.out) == before
    assert project.main(*command, "--unprotected")[0] == 0
    assert digests.listing(project.out).keys() == digests.listing(bare).keys()


def test_load_checks_the_signature_when_it_is_given_a_key(photos):
    private, public = write_keys(photos, ed25519.Ed25519PrivateKey.generate())
    other = write_keys(photos, ed25519.Ed25519PrivateKey.generate(), "other")[1]
    photos.run()
    with pytest.raises(GateError, match="there is no signature"):
        optimizer.load(photos.out, public_key=public)
    photos.run(options={"sign": private})
    assert "cryptography" in (photos.out / "requirements.txt").read_text()
    image = photos.folder / "images/red/0.png"
    for folder in (photos.out, photos.out / "oci"):
        with optimizer.load(folder, public_key=public) as engine:
            assert engine.predict([image])[0][0]["label"] == "red"
    assert photos.main("predict", photos.out, image, "--key", other)[0] == 1
    (path := photos.out / "manifest.json").write_text(path.read_text() + " ")
    with pytest.raises(GateError, match="not what this key signed"):
        optimizer.load(photos.out, public_key=public)


def test_control_characters_reach_the_terminal_as_text(photos):
    (photos.folder / "images/red").rename(photos.folder / "images/\x1b[31m")
    (photos.folder / "images/0").mkdir()
    photos.file("images/0/\x1b]0;a\x07\u202e.png", "no image")
    photos.write("[build]", data={"validation": {"images": "images", "mean": 0}})
    code, output, errors = photos.main("run", photos.path, "--out", photos.out)
    assert (code, r"\x1b]0;a\x07\u202e.png" in errors, r"`\x1b[31m` is not a number" in errors) == (2, True, True), (
        errors
    )
    assert all(map(str.isprintable, (output + errors).splitlines()))


def test_only_a_setting_that_every_batch_has_is_kept_and_each_column_has_its_own_range():
    random = np.random.default_rng(0)
    batches = [
        {"codes": random.integers(0, (2, 1000), (8, 2)), "rate": np.array(16000), "vitals": random.normal(37, 1, 3)}
        for _ in range(3)
    ]
    (feed, *_), telling = made_up_samples(lambda feed: {"y": feed["codes"]}, lambda: batches, 0.01)
    assert (telling, feed["rate"], np.isin(feed["vitals"], batches[0]["vitals"]).any()) == (True, 16000, False)
    assert feed["codes"][:, 0].max() == 1 < 100 < feed["codes"][:, 1].max() < 1000


def test_an_offset_in_the_outputs_tightens_the_limit_of_the_replay():
    batches = [graphs.images(8, 0)]
    (feed, outputs, stated), telling = made_up_samples(lambda feed: {"y": feed["x"] + 60}, lambda: batches, 0.1)
    assert telling
    assert stated["limit"] < distance(outputs, {"y": 60 - feed["x"]}) < 0.1
