import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

from tests.support.graphs import Net
from tests.support.pairs import predict, rejected, validated

DATA = {"validation": {"images": "images", "masks": "masks", "scale": 1 / 255}}


def by_colour(gains=(1, 1, 1)):
    net = Net()
    return net.model(y=net.op("Conv", net.input("x", ["batch", 3, 16, 16]), 9.0 * np.diag(gains)[..., None, None]))


@pytest.fixture
def masks(project):
    """Each pixel's true class, and the one that its colour shows. They differ in the first column."""
    shown = np.random.default_rng(0).integers(0, 3, (12, 4, 4)).repeat(4, 1).repeat(4, 2)
    true = shown.copy()
    true[:, :, 0], true[:, 0] = 0, 255
    for number in range(12):
        pixels = (100 + 50 * np.eye(3)[shown[number]]).astype(np.uint8)
        Image.fromarray(pixels).save(project.file(f"images/{number}.png", b""))
        Image.fromarray(true[number].astype(np.uint8)).save(project.file(f"masks/{number}.png", b""))
    return true, shown


def test_mean_iou_is_scikit_learns_and_leaves_out_ignored_pixels(project, masks):
    true, shown = masks
    manifest, gates = validated(project, by_colour(), data=DATA)
    wanted = jaccard_score(true[true != 255], shown[true != 255], average="macro")
    assert (manifest["task"]["name"], "mask_agreement" in gates) == ("segmentation", True)
    assert project.gates(manifest)["mean_iou"]["value"] == pytest.approx(wanted)
    (found,) = predict(project, project.folder / "images/0.png")
    assert len(found) == len(np.unique(shown[0]))


def test_an_engine_that_loses_a_class_fails(project, masks):
    assert "mean_iou fell" in rejected(project, by_colour(), by_colour((1, 1, 0.6)), data=DATA)
