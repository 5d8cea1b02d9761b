import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import optimizer
from optimizer import InputError, SetupError
from optimizer.frameworks import paddle_setup

NET = """
import torch
from widths import WIDTH
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, WIDTH, 3)
    def forward(self, x):
        return self.conv(x).relu().mean((2, 3))
def build():
    return Net()
"""
PADDLE = """
import paddle, sys
class Odd(paddle.nn.Layer):
    def forward(self, x):
        return paddle.digamma(x) * self.gain
plain = paddle.nn.Sequential(paddle.nn.Conv2D(3, 8, 3), paddle.nn.AdaptiveAvgPool2D(1), paddle.nn.Flatten())
odd = Odd()
odd.gain = odd.create_parameter([1])
for name, layer in (("plain", plain), ("odd", odd)):
    spec = paddle.static.InputSpec([None, 3, None, None], name="x")
    paddle.jit.save(layer, f"{sys.argv[1]}/{name}/inference", [spec])
"""
KERAS = """
import keras
image = keras.Input((None, None, 3), name="image")
pooled = keras.layers.GlobalAveragePooling2D()(keras.layers.Conv2D(8, 3)(image))
model = keras.Model(image, keras.layers.Dense(4)(pooled))
model.save("model.keras")
model.export("saved")
"""
TEXTS = 'sentence,label\na fine film,POSITIVE\n"dull, long and loud",NEGATIVE\nloud,NEGATIVE\n'


def test_a_pytorch_module_is_exported_with_a_dynamic_batch_and_its_imports_in_the_key(isolated):
    isolated.file("net.py", NET)
    isolated.file("widths.py", "WIDTH = 10\n")
    manifest = isolated.run("[build]", model="net.py:build")
    assert manifest["engines"][0]["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 3, 16, 16]}]
    assert manifest["source"]["relative_error"] < 1e-5
    isolated.file("widths.py", "WIDTH = 12\n")
    assert isolated.run()["engines"][0]["outputs"][0]["shape"] == ["batch", 12]


def test_a_pt2_program_and_a_model_that_does_not_match_itself(project):
    import torch

    module, batch = torch.nn.Conv2d(3, 4, 3), {"input": {0: torch.export.Dim("batch")}}
    torch.export.save(
        torch.export.export(module, (torch.ones(2, 3, 8, 8),), dynamic_shapes=batch), project.folder / "m.pt2"
    )
    assert project.run("[build]", model="m.pt2", data=None)["source"]["relative_error"] < 1e-5
    project.file(
        "noisy.py",
        "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x):\n        return torch.rand_like(x)\n",
    )
    project.fails(InputError, "differ from the source's", "[build]", model="noisy.py:Net")


def test_a_hugging_face_folder_brings_its_task_tokenizer_and_classes(project):
    from optimizer.frameworks.pytorch import tolerate_torchvision

    tolerate_torchvision()
    import transformers

    sizes = {
        "vocab_size": 16,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    config = transformers.BertConfig(**sizes, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    transformers.BertForSequenceClassification(config).save_pretrained(project.folder / "bert")
    project.file("bert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nfine\nfilm\ndull\nloud\n")
    project.file("texts.csv", TEXTS)
    data = "{validation: {text: texts.csv, column: sentence, label: label, batch_size: 2}}"
    engine = project.run("[shapes, build]", model="bert", data=data)["engines"][0]
    assert [tensor["name"] for tensor in engine["inputs"]] == ["input_ids", "attention_mask", "token_type_ids"]
    assert (engine["profiles"][0]["input_ids"]["min"], engine["profiles"][0]["input_ids"]["max"]) == ([1, 3], [2, 512])
    assert engine["metrics"]["top1"] == engine["metrics"]["reference_top1"]


@pytest.mark.parametrize("masked", [False, True])
def test_a_speech_model_takes_waveforms_and_a_mask_only_if_it_was_trained_with_one(project, masked):
    from optimizer.frameworks.pytorch import tolerate_torchvision

    tolerate_torchvision()
    import transformers

    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_stride=(20, 16),
        conv_kernel=(40, 20),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(project.folder / "speech")
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(project.folder / "speech")
    inputs = project.run("[build]", model="speech", data=None)["engines"][0]["inputs"]
    names = ["input_values", "attention_mask"] if masked else ["input_values"]
    assert [(tensor["name"], tensor["shape"]) for tensor in inputs] == [(n, ["batch", "samples"]) for n in names]


@pytest.mark.network
def test_a_hub_repository_with_onnx_is_pinned_and_needs_no_torch(project):
    project.file("texts.csv", TEXTS)
    manifest = project.run(
        "[build]", model="hf://Xenova/all-MiniLM-L6-v2", data="{validation: {text: texts.csv, column: sentence}}"
    )
    assert len(manifest["source"]["revision"]) == 40
    assert "torch" not in manifest["environment"]["packages"]


@pytest.mark.network
def test_a_timm_model_brings_its_preprocessing(project):
    from PIL import Image

    (project.folder / "images").mkdir()
    Image.new("RGB", (300, 400), "red").save(project.folder / "images" / "a.jpg")
    manifest = project.run("[build]", model="timm://resnet18.a1_in1k", data="{validation: {images: images}}")
    options = manifest["data"]["validation"]["options"]
    assert (options["crop"], options["interpolation"], options["mean"][0]) == (224, "bicubic", 0.485)


def test_keras_files_and_saved_models(isolated):
    subprocess.run([sys.executable, "-c", KERAS], cwd=isolated.folder, check=True, capture_output=True)
    results = []
    for model in ("model.keras", "saved"):
        manifest = isolated.run("[build]", model=model, data=None)
        assert manifest["source"]["relative_error"] < 1e-5
        with optimizer.load(isolated.out) as engine:
            results += engine.run({"image": np.ones((3, 9, 7, 3), np.float32)}).values()
    np.testing.assert_allclose(*results, atol=1e-5)


def test_a_python_that_is_too_new_for_paddle_is_refused_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(paddle_setup, "NEWEST_PYTHON", (3, 10))
    with pytest.raises(SetupError, match=r"no build for this Python.*Python 3\.10.*OPTIMIZE_PADDLE_PYTHON"):
        paddle_setup.ensure_interpreter(tmp_path / "hints")
    assert not (tmp_path / "hints").exists()


@pytest.fixture(scope="module")
def paddle(tmp_path_factory):
    """The environment that the product sets up by itself, and two models made in it."""
    if sys.version_info[:2] > paddle_setup.NEWEST_PYTHON:
        pytest.skip("paddle2onnx has no build for this Python")
    folder = tmp_path_factory.mktemp("paddle")
    python, fresh = paddle_setup.ensure_interpreter(folder / "cache" / "hints")
    (folder / "make.py").write_text(PADDLE)
    assert (fresh, python.run(folder / "make.py", folder).returncode) == (True, 0)
    return folder, python.python


@pytest.mark.network
@pytest.mark.xdist_group("paddle")
def test_paddle_is_checked_against_paddle_inference(project, paddle):
    manifest = project.run("[build]", {"cache_dir": paddle[0] / "cache"}, model=str(paddle[0] / "plain"))
    assert (manifest["source"]["framework"], manifest["source"]["relative_error"] < 1e-5) == (
        "paddlepaddle 3.2.2",
        True,
    )


@pytest.mark.network
@pytest.mark.xdist_group("paddle")
def test_paddles_traps_are_clear_errors(project, paddle):
    passes = f"[export: {{python: {json.dumps(str(paddle[1]))}}}, build]"
    project.fails(InputError, "does not support .*digamma", passes, model=str(paddle[0] / "odd"))
    weights = shutil.copytree(paddle[0] / "plain", project.folder / "cut") / "inference.pdiparams"
    whole = weights.read_bytes()
    for length in (10, 22, len(whole) - 100, len(whole) - 1):
        weights.write_bytes(whole[:length])
        project.fails(InputError, "ends inside a tensor", passes, model="cut")
    passes = f"[export: {{python: {json.dumps(sys.executable)}}}, build]"
    project.fails(SetupError, "lacks paddle", passes, model=str(paddle[0] / "plain"))


@pytest.mark.network
@pytest.mark.xdist_group("paddle")
@pytest.mark.parametrize("name", ["PP-LCNet_x0_25_textline_ori", "ch_ppocr_mobile_v2.0_cls", "ch_PP-OCRv3_det"])
def test_published_paddle_models(shared, project, paddle, name):
    data = {
        "validation": {"images": str(shared / "paddle/images/lines"), "limit": 8}
        | ({"multiple_of": 32} if "det" in name else {})
        | ({} if "LCNet" in name else {"mean": 0.5, "std": 0.5})
    }
    manifest = project.run(
        "[simplify, build]", {"cache_dir": paddle[0] / "cache"}, model=str(shared / "paddle" / name), data=data
    )
    assert manifest["status"] == "validated"
    assert (manifest["data"]["validation"]["options"]["resize"] == [80, 160]) == ("LCNet" in name)


@pytest.mark.network
@pytest.mark.xdist_group("paddle")
def test_an_old_paddle_model_is_converted_at_the_shape_that_the_recipe_gives(shared, project, paddle):
    """At its stated 32x100, the last pooling window is cut to one row."""
    manifest = project.run(
        "[export: {inputs: {x: {shape: [batch, 3, 48, 192]}}}, build]",
        {"cache_dir": paddle[0] / "cache"},
        model=str(shared / "paddle/ch_ppocr_mobile_v2.0_cls"),
        data={"validation": {"images": str(shared / "paddle/images/lines"), "limit": 8, "mean": 0.5, "std": 0.5}},
    )
    assert (manifest["status"], manifest["engines"][0]["inputs"][0]["shape"][1:]) == ("validated", [3, 48, 192])
