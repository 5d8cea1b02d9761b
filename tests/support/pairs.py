"""A right model and a damaged one, for the tests in which a task's gates must tell them apart."""

import onnx

import optimizer
from optimizer.runtime.errors import GateError
from tests.support.heads import AGAINST_RIGHT, PLAIN


def validated(project, model, passes=PLAIN, **recipe):
    """The manifest, and the names of the gates that the engine passed."""
    onnx.save(model, project.folder / "model.onnx")
    manifest = project.run(passes, **recipe)
    return manifest, {name.partition("[")[0] for name in project.gates(manifest)}


def rejected(project, right, damaged, **recipe):
    """What the run says of the `damaged` model."""
    onnx.save(right, project.folder / "right.onnx")
    onnx.save(damaged, project.folder / "model.onnx")
    return str(project.fails(GateError, "parity failed", AGAINST_RIGHT, **recipe))


def predict(project, *items):
    with optimizer.load(project.out) as engine:
        return engine.predict(list(items))
