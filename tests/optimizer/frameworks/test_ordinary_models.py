"""Models that users bring, each held against its own library."""

import json

import numpy as np
import peft
import pytest
import sentencepiece
import torch
import transformers as hf
from torchvision.transforms.functional import to_tensor

from optimizer import InputError
from optimizer.core.options import usercode
from tests.support import pretrained
from tests.support.pretrained import IMAGES, SIZES, TEXT, TEXTS, by_class, picture, predict

DETECTORS = """
import torch
from torch import nn
from torchvision.models import detection, segmentation
from torchvision.ops import MultiScaleRoIAlign

def body():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 32, 3, 4, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU())
    layers.out_channels = 32
    return layers

SIZES = {"min_size": 64, "max_size": 128}
anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))

def faster():
    layers, head = body(), detection.faster_rcnn.FastRCNNPredictor(32, 3)
    head.cls_score.weight.data *= 60
    net = detection.FasterRCNN(
        layers, rpn_anchor_generator=anchors, rpn_post_nms_top_n_test=20, box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(288, 32), box_predictor=head, box_detections_per_img=8, **SIZES
    )
    return net.eval(), ([torch.rand(3, 64, 80)],)

def retina():
    net = detection.RetinaNet(body(), 3, anchor_generator=anchors, detections_per_img=8, **SIZES)
    for name, weights in net.head.classification_head.named_parameters():
        weights.data.normal_(0, 0.1 if "weight" in name else 0.01)
    return net.eval(), (torch.rand(2, 3, 64, 80),)

def deeplab():
    layers = nn.ModuleDict({"aux": body(), "out": nn.Conv2d(32, 32, 1)})
    backbone = segmentation._utils.nn.Sequential()
    backbone.layers = layers
    backbone.forward = lambda x: {"aux": (inner := layers["aux"](x)), "out": layers["out"](inner)}
    net = segmentation.DeepLabV3(backbone, segmentation.deeplabv3.DeepLabHead(32, 4), segmentation.fcn.FCNHead(32, 4))
    return net.eval(), (torch.rand(2, 3, 48, 64),)
"""


def built(project, name):
    with usercode.calling(project.file("net.py", DETECTORS), name, project.folder, {}) as (net, _):
        return net.requires_grad_(False)


@pytest.mark.parametrize("name", ["faster", "retina"])
def test_torchvisions_detectors_take_images_of_any_size(project, name):
    net, sizes = built(project, name), np.random.default_rng(0).integers(30, 700, (20, 2)).tolist()
    pretrained.write_images(project)
    project.run("[build]", model=f"net.py:{name}", data=IMAGES, task={"name": "detection", "score": 0.05})
    images = [picture(*size) for size in sizes]
    for wanted, found in zip((net([to_tensor(image)])[0] for image in images), predict(project, images), strict=True):
        assert np.reshape([each["box"] for each in found], (-1, 4)) == pytest.approx(wanted["boxes"].numpy(), abs=0.05)
        assert [each["score"] for each in found] == pytest.approx(wanted["scores"].tolist(), abs=1e-4)


def test_deeplab_is_a_segmenter_whose_aux_is_left_aside(project):
    built(project, "deeplab")
    pretrained.write_images(project)
    task = project.run("[build]", model="net.py:deeplab", data={"validation": {"images": "images", "mean": 0}})["task"]
    assert (task["name"], task["output"]) == ("segmentation", "out")


def test_a_module_in_bfloat16_is_widened(project):
    code = (
        "import torch\ndef build(): return torch.nn.Conv2d(3, 2, 3).bfloat16(), (torch.rand(2, 3, 16, 16).bfloat16(),)"
    )
    project.file("net.py", code)
    manifest = project.run("[build]", model="net.py:build", data={"validation": {"npz": "calibration.npz"}})
    assert manifest["engines"][0]["inputs"][0]["dtype"] == "float32"


def test_a_bart_classifier_reads_each_texts_own_end(project):
    sides = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = hf.BartConfig(
        **sides, vocab_size=32, d_model=16, max_position_embeddings=24, init_std=0.3, pad_token_id=0, eos_token_id=3
    )
    words = pretrained.tokenizer(model_input_names=["input_ids", "attention_mask"])
    model = pretrained.save(project, hf.BartForSequenceClassification, config, words)
    project.run("[build]", model="model", data=TEXTS)
    texts = ["w1 [SEP] w2 [SEP] w3", "w4 w5"]
    for text, result in zip(texts, predict(project, texts), strict=True):
        assert by_class(result) == pytest.approx(
            model(**words(text, return_tensors="pt")).logits.softmax(1)[0], abs=1e-4
        )


def test_either_tower_of_clip(project):
    config = hf.CLIPConfig(
        text_config=TEXT | {"eos_token_id": 3}, vision_config=SIZES | {"image_size": 32}, projection_dim=8
    )
    words = pretrained.tokenizer(model_input_names=["input_ids", "attention_mask"])
    pretrained.save(project, hf.CLIPModel, config, words, hf.CLIPImageProcessor(size=32, crop_size=32))
    for data, output in ((IMAGES, "image_embeds"), (TEXTS, "text_embeds")):
        manifest = project.run("[build]", model="model", data=data)
        assert (manifest["task"]["output"], manifest["fidelity"]["stages"]["results"] > 3) == (output, True)
    project.fails(InputError, "export: {tower: image}", "[build]", model="model", data={"validation": {"random": True}})


def test_a_pooler_that_the_checkpoint_lacks_is_not_the_embedding(project):
    config = hf.ViTConfig(**SIZES, image_size=32)
    pretrained.save(
        project, lambda config: hf.ViTModel(config, add_pooling_layer=False), config, hf.ViTImageProcessor(size=32)
    )
    assert project.run("[build]", model="model", data=IMAGES)["task"]["output"] == "last_hidden_state"


def test_marian_with_its_sentencepiece_files(project):
    sentences = {
        "source": "The cat sat on the mat, and a dog ran by.",
        "target": "Die Katze saß auf der Matte im Haus.",
    }
    pieces = []
    for side, sentence in sentences.items():
        with project.file(f"{side}.spm", b"").open("wb") as file:
            lines = (" ".join(np.random.default_rng(seed).permutation(sentence.split())) for seed in range(50))
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=lines, model_writer=file, vocab_size=40, hard_vocab_limit=False
            )
        model = sentencepiece.SentencePieceProcessor(file.name)
        pieces += model.id_to_piece(list(range(3, len(model))))
    # The vocabulary lacks one of the source's pieces.
    tokens = ["</s>", "<unk>", ">>de<<", *sorted(set(pieces) - {"▁dog", "g"}), "<pad>"]
    project.file("vocab.json", json.dumps({token: number for number, token in enumerate(tokens)}))
    words = hf.MarianTokenizer(*(str(project.folder / name) for name in ("source.spm", "target.spm", "vocab.json")))
    sides = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    pad = dict.fromkeys(("pad_token_id", "decoder_start_token_id"), len(tokens) - 1)
    config = hf.MarianConfig(
        **sides, **pad, vocab_size=len(tokens), d_model=16, max_position_embeddings=64, init_std=0.8
    )
    model = pretrained.save(project, hf.MarianMTModel, config, words)
    project.file("texts.txt", "The cat sat.\nA dog ran on the mat.\n")
    assert project.run("[build]", model="model", data=TEXTS)["fidelity"]["stages"]["results"] >= 2
    texts = [">>de<< The  dog, ﬁne and Ω, ran.", "a cat"]
    wanted = [model.generate(**words(text, return_tensors="pt"), max_new_tokens=9)[0] for text in texts]
    assert predict(project, texts, max_new_tokens=9) == words.batch_decode(wanted, skip_special_tokens=True)


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside its base"])
def test_an_adapter_is_applied(project, monkeypatch, beside):
    kind, words = hf.BertForSequenceClassification if beside else hf.BertForMaskedLM, pretrained.tokenizer()
    pretrained.save(project, kind, hf.BertConfig(**TEXT, num_labels=3 if beside else 2), words)
    base = hf.AutoModelForSequenceClassification.from_pretrained(project.folder / "model", num_labels=3)
    pooler = [] if beside else ["pooler"]
    lora = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["value"], init_lora_weights=False, modules_to_save=pooler
    )
    tuned = peft.get_peft_model(base, lora).eval().requires_grad_(False)
    for name, weights in tuned.named_parameters():
        weights.add_(0.3 * torch.randn_like(weights) * ("modules_to_save" in name))
    tuned.save_pretrained(project.folder / (name := "model" if beside else "adapter"))
    manifest = project.run("[build]", model=name, data=TEXTS)
    wanted = tuned(**words("w1 w2 w3", return_tensors="pt")).logits.softmax(1)[0]
    assert by_class(predict(project, ["w1 w2 w3"])[0]) == pytest.approx(wanted, abs=1e-4)
    assert manifest["fidelity"]["stages"]["results"] == 5
    if not beside:
        pretrained.edit(project, "config.json", hidden_act="relu")
        assert project.plan()["export"]["status"] == "run"
    pretrained.uninstall(monkeypatch, "peft")
    assert "needs peft" in project.main("run", project.path, "--out", project.out)[2]


def test_a_saved_model_gets_its_inputs_by_name(isolated):
    import tensorflow as tf

    names = ["age", "price", "visits", "rank", "hour"]

    @tf.function(input_signature=[tf.TensorSpec([None, 4], tf.float32, name) for name in names])
    def score(age, price, visits, rank, hour):
        return {"y": age + 2 * price - 3 * visits + 5 * rank + 7 * hour}

    tf.saved_model.save(tf.Module(), str(isolated.folder / "saved"), signatures=score)
    values = np.random.default_rng(0).normal(size=(5, 8, 4)).astype(np.float32)
    np.savez(isolated.folder / "validation.npz", **dict(zip(names, values, strict=True)))
    isolated.run("[build]", model="saved", data={"validation": {"npz": "validation.npz"}}, task="none")
    (result,) = predict(isolated, [dict(zip(names, values[:, 0], strict=True))])
    assert result["y"] == pytest.approx(np.array([1, 2, -3, 5, 7]) @ values[:, 0], abs=1e-4)
