"""The library as the judge, and settings as a closed world."""

from dataclasses import replace

import numpy as np
import pytest
import transformers as hf

from optimizer import InputError
from optimizer.evaluation import text_probes
from optimizer.frameworks.stated import image_processor
from optimizer.runtime import boxes
from optimizer.runtime.preprocess.text import TextPreprocessor
from optimizer.runtime.tasks import classification, segmentation
from tests.support import generative, pretrained
from tests.support.pretrained import IMAGES, SIZES, TEXT, TEXTS, by_class, predict

VIT = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": 32}


def bert(project, **settings):
    config = hf.BertConfig(**TEXT, num_labels=3)
    return pretrained.save(project, hf.BertForSequenceClassification, config, pretrained.tokenizer(**settings))


def test_the_manifest_and_the_table_say_who_judged(project):
    pretrained.save_onnx_folder(project, VIT)
    project.write("[build]", model="model", data=IMAGES)
    code, table, remarks = project.main("run", project.path, "--out", project.out)
    assert project.manifest()["fidelity"] == {
        "judge": "transformers",
        "version": hf.__version__,
        "stages": {"preprocessing": 5},
    }
    assert (code, "Judge" in table, "transformers" in table, "agrees on the preprocessing of 5" in remarks) == (
        0,
        True,
        True,
        True,
    )


def test_they_say_that_nobody_could(project, monkeypatch):
    pretrained.save_onnx_folder(project, VIT)
    pretrained.uninstall(monkeypatch, "transformers")
    project.write("[build]", model="model", data=IMAGES)
    assert "nobody" in project.main("run", project.path, "--out", project.out)[1]
    assert project.manifest()["fidelity"] == {"judge": None, "reason": "transformers is not installed"}


@pytest.mark.parametrize(
    ("misreading", "words"),
    [
        ({"color": "rgb"}, "the colour .*`color`"),
        ({"mean": 0.02}, "the colour .*`mean`"),
        ({"antialias": False}, "its pixels differ.*`antialias`"),
        ({"resize": 41}, "its pixels differ.*`resize`"),
        ({"crop": 30}, r"\[3, 30, 30\] here.*`crop`"),
    ],
)
def test_other_pixels_fail_the_run_and_name_the_setting(project, monkeypatch, misreading, words):
    pretrained.save_onnx_folder(project, CROPPED | {"image_processor_type": "MobileViTImageProcessor"})
    rules = (*image_processor._RULES["MobileViT"], lambda keys, found: found.update(misreading))
    monkeypatch.setitem(image_processor._RULES, "MobileViT", rules)
    project.fails(
        InputError,
        f"(?s)differs from transformers in its preprocessing.*{words}",
        "[build]",
        model="model",
        data=IMAGES,
    )


def test_a_difference_that_only_a_wide_image_shows(project, monkeypatch):
    size = {"shortest_edge": 48, "longest_edge": 90}
    pretrained.save_onnx_folder(project, {"image_processor_type": "DetrImageProcessor", "size": size})
    monkeypatch.setitem(image_processor._RULES, "Detr", (lambda keys, found: found.pop("max_side"),))
    project.fails(InputError, "on a wide image", "[build]", model="model", data=IMAGES)


@pytest.mark.parametrize(
    "stated", [{"resize": [20, 24]}, {"mean": 0.1, "std": 3}, {"color": "bgr"}, {"interpolation": "nearest"}]
)
def test_what_the_recipe_states_of_images_holds_on_both_sides(project, stated):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    pretrained.save(project, hf.ResNetForImageClassification, config, hf.ViTImageProcessor(size=32))
    manifest = project.run("[build]", model="model", data={"validation": {"images": "images"} | stated})
    assert manifest["fidelity"]["stages"] == {"preprocessing": 5, "results": 5}
    assert stated.keys() <= {
        key for key, value in manifest["task"]["preprocessing"].items() if np.all(value == np.array(stated.get(key)))
    }


def test_an_unknown_key_is_refused_unless_the_library_shows_it_to_be_harmless(project, monkeypatch):
    pretrained.save_onnx_folder(project, VIT | {"sharpen": 2, "switched_off": False})
    manifest = project.run("[build]", model="model", data=IMAGES)
    assert manifest["fidelity"]["harmless"] == ["`sharpen` in preprocessor_config.json"]
    pretrained.uninstall(monkeypatch, "transformers")
    project.fails(InputError, "`sharpen` in preprocessor_config.json may change the results")
    assert project.run("[export: {ignore: sharpen}, build]", model="model", data=IMAGES)["status"] == "validated"
    stated = {"validation": {"images": "images", "resize": 16, "mean": 0}}
    assert project.run("[build]", model="model", data=stated)["status"] == "validated"


def test_a_key_that_is_not_obeyed_is_named_beside_the_difference(project):
    pretrained.save_onnx_folder(project, CROPPED | {"image_processor_type": "LlavaImageProcessor", "do_pad": True})
    project.fails(InputError, "not obeyed: `do_pad` in preprocessor_config.json", "[build]", model="model", data=IMAGES)


def test_a_release_of_arrays_does_not_offer_preprocessing_that_is_not_understood(project):
    pretrained.save_onnx_folder(project, VIT | {"sharpen": 2})
    manifest = project.run(
        "[build]", model="model", data={"validation": {"random": {"shapes": {"pixel_values": [2, 3, 8, 8]}}}}
    )
    assert manifest["task"]["preprocessing"] == {"kind": "arrays"}


def test_a_long_text_is_cut_where_and_on_the_side_that_the_tokenizer_says(project, monkeypatch):
    model, words = bert(project, model_max_length=12, truncation_side="left"), pretrained.WORDS[5:]
    assert project.run("[build]", model="model", data=TEXTS)["fidelity"]["stages"] == {"preprocessing": 5, "results": 5}
    wanted = model(**pretrained.tokenizer()(" ".join(words[-10:]), return_tensors="pt")).logits.softmax(1)[0]
    assert by_class(predict(project, [" ".join(words)])[0]) == pytest.approx(wanted, abs=1e-4)

    stated = {"validation": TEXTS["validation"] | {"max_length": 7, "cut_side": "right"}}
    assert project.run("[build]", model="model", data=stated)["fidelity"]["stages"]["results"] == 5

    configure = TextPreprocessor._configure
    monkeypatch.setattr(
        TextPreprocessor, "_configure", lambda self, *given: configure(replace(self, cut_side="right"), *given)
    )
    stated = {"validation": TEXTS["validation"] | {"batch_size": 2}}
    project.fails(InputError, "(?s)preprocessing, on a long text.*`cut_side`", "[build]", model="model", data=stated)


def test_positions_limit_a_text_where_the_tokenizer_states_no_limit(project):
    config = hf.RobertaConfig(**TEXT, pad_token_id=1, num_labels=3)
    pretrained.save(project, hf.RobertaForSequenceClassification, config, pretrained.tokenizer())
    manifest = project.run("[build]", model="model", data=TEXTS)
    assert (manifest["task"]["preprocessing"]["max_length"], manifest["fidelity"]["stages"]["results"]) == (22, 5)


def test_other_results_fail_the_run(project, monkeypatch):
    bert(project)
    monkeypatch.setattr(classification, "softmax", lambda scores, axis: classification.sigmoid(scores))
    project.fails(InputError, "differs from transformers in its results", "[build]", model="model", data=TEXTS)


def test_other_boxes_fail_the_run(project, monkeypatch):
    config = hf.YolosConfig(**SIZES, image_size=[32, 32], num_detection_tokens=4, num_labels=2, initializer_range=0.3)
    pretrained.save(
        project, hf.YolosForObjectDetection, config, hf.YolosImageProcessor(size={"height": 32, "width": 32})
    )
    monkeypatch.setattr(boxes, "_corners", lambda centred: centred[:, :4].astype(float))
    project.fails(InputError, "in its results.* boxes here", "[build]", model="model", data=IMAGES)


def test_other_masks_fail_the_run_and_reduced_labels_are_obeyed(project, monkeypatch):
    stages = {
        key: [size] for key, size in {"hidden_sizes": 8, "depths": 1, "num_attention_heads": 1, "sr_ratios": 1}.items()
    }
    config = hf.SegformerConfig(
        **stages, num_encoder_blocks=1, decoder_hidden_size=8, num_labels=3, initializer_range=0.5
    )
    processor = hf.SegformerImageProcessor(size=32, do_reduce_labels=True)
    model = pretrained.save(project, hf.SegformerForSemanticSegmentation, config, processor)
    for path in (project.folder / "images").iterdir():
        image = pretrained.Image.open(path)
        (classes,) = processor.post_process_semantic_segmentation(
            model(**processor(image, return_tensors="pt")), [image.size[::-1]]
        )
        mask = classes.numpy().astype(np.uint8) + 1
        mask[:9] = 0
        pretrained.Image.fromarray(mask).save(project.file(f"masks/{path.name}", b""))
    manifest = project.run("[build]", model="model", data={"validation": {"images": "images", "masks": "masks"}})
    assert project.gates(manifest)["mean_iou"]["value"] > 0.97
    monkeypatch.setattr(segmentation, "_contenders", lambda planes: [0])
    project.fails(InputError, "of its pixels have another class", "[build]", model="model", data=IMAGES)


@pytest.mark.parametrize("pad", [None, 4])
def test_an_answer_does_not_depend_on_its_batch(project, monkeypatch, pad):
    config = hf.GPT2Config(
        n_embd=16, n_layer=1, n_head=2, n_positions=24, vocab_size=32, initializer_range=0.4, pad_token_id=pad
    )
    words = pretrained.tokenizer(
        padding_side="left" if pad else "right", model_input_names=["input_ids", "attention_mask"]
    )
    model = pretrained.save(project, hf.GPT2ForSequenceClassification, config, words)
    assert project.run("[build]", model="model", data=TEXTS)["task"]["preprocessing"]["pad"] == "none"
    wanted = model(**words("w1 w2", return_tensors="pt")).logits.softmax(1)[0]
    assert by_class(predict(project, ["w1 w2", "w3 " * 9])[0]) == pytest.approx(wanted, abs=1e-4)

    monkeypatch.setattr(text_probes, "padding_matters", lambda *given: False)
    data = {"validation": TEXTS["validation"] | {"limit": 5}}
    project.fails(InputError, "(?s)in its batching.*`pad: none`", "[build]", model="model", data=data)


def test_generation_settings_are_obeyed_or_named(project):
    generative.save("gpt2", project.folder / "model")
    project.file("texts.txt", "\n".join(generative.texts(4, 0)))
    pretrained.edit(project, "generation_config.json", sequence_bias=[[[20], 50.0]], num_beams=2)
    project.fails(
        InputError,
        "(?s)in its results.*`sequence_bias` in generation_config.json",
        "[build]",
        model="model",
        data=TEXTS,
    )
    manifest = project.run(
        "[export: {generation: {sequence_bias: null, max_new_tokens: 3}}, build]", model="model", data=TEXTS
    )
    assert (manifest["fidelity"]["stages"]["results"], len(predict(project, ["w1 w2"])[0].split())) == (4, 3)
    project.fails(
        InputError,
        "`export.generation.do_sample` cannot",
        "[export: {generation: {do_sample: true}}, build]",
        model="model",
        data=TEXTS,
    )
