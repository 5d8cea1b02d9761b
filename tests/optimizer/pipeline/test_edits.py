"""A file that is written while a step reads it never leaves a result under another content's digest."""

import numpy as np
import onnx
import pytest
from PIL import Image

from optimizer import InputError
from optimizer.pipeline.execution import worker
from tests.support import graphs


@pytest.fixture
def during(monkeypatch):
    """Give a file other content as the first job of a pass starts, and with `revert`, its own again as that ends."""

    def arrange(name, path, content, *, revert):
        perform, original, pending = worker.perform, path.read_bytes(), {name}

        def disturbed(job):
            if job.name not in pending:
                return perform(job)
            pending.clear()
            path.write_bytes(content)
            outcome = perform(job)
            if revert:
                path.write_bytes(original)
            return outcome

        monkeypatch.setattr(worker, "perform", disturbed)
        return original

    return arrange


def other_model(project):
    model = onnx.load(project.folder / "model.onnx")
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 2, weight.name))
    return "export", project.folder / "model.onnx", model.SerializeToString()


def other_weights(project):
    onnx.save(graphs.cnn(), project.folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    path = project.folder / "weights.bin"
    return "export", path, (np.fromfile(path, np.float32) * 2).tobytes()


def other_samples(project):
    np.savez(project.folder / "other.npz", **graphs.images(64, 9), label=np.zeros(64, int))
    return "reference", project.folder / "validation.npz", (project.folder / "other.npz").read_bytes()


def outputs(manifest):
    return {step["id"]: step["outputs"] for step in manifest["steps"]}


def clean(project):
    return outputs(project.run("[build]", options={"cache_dir": project.folder / "fresh"}))


@pytest.mark.parametrize("edit", [other_model, other_weights, other_samples])
def test_an_edit_that_is_undone_has_the_step_done_again(project, during, edit):
    name, path, content = edit(project)
    wanted = clean(project)
    during(name, path, content, revert=True)
    assert outputs(project.run()) == wanted


@pytest.mark.parametrize("edit", [other_model, other_samples])
def test_an_edit_that_stays_fails_the_run_and_nothing_is_kept(project, during, edit):
    name, path, content = edit(project)
    wanted = clean(project)
    original = during(name, path, content, revert=False)
    project.fails(InputError, f"{path.name} changed during the run")
    path.write_bytes(original)
    assert outputs(project.run()) == wanted


def test_a_folders_digest_covers_the_images_that_are_read_and_no_other_file(project):
    def draw(shade):
        Image.new("RGB", (16, 16), (shade, 0, 0)).save(project.file("images/.store/a.png", b""))

    draw(10)
    project.file("labels.csv", "file,label\n.store/a.png,0\n")
    project.run("[build]", data="{validation: {images: images, labels: labels.csv, mean: 0}}")
    project.file("images/notes.txt", "not read")
    assert not project.ran(project.run())
    draw(200)
    assert project.ran(project.run()) == {"task", "fidelity", "reference", "parity"}
