"""For `fidelity.py`: Transformers architectures for each of our tasks, tiny and random."""

import json
from functools import partial

import numpy as np
import soundfile
import torch
import transformers as hf
from fidelity_cases import (
    VOCABULARY,
    Case,
    against,
    best_span,
    close,
    generated,
    same_boxes,
    same_classes,
    same_entities,
    same_text,
    texts,
    tokenizer,
    unseen_pictures,
    unseen_texts,
    write_pictures,
    write_texts,
)
from pycocotools import mask as coco

POSITIONS = 48
# Each is set where a config has it.
TINY = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size", "pooler_hidden_size", "emb_dim"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim", "ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers", "n_layer", "num_decoder_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("num_attention_heads", "n_heads", "n_head", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv", "d_head", "projection_dim", "word_embed_proj_dim", "projection_size"), 16),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), POSITIONS),
    **{"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "d_inner": 48},
    **{"decoder_start_token_id": 2, "cls_token_id": 2, "sep_token_id": 3, "image_size": 64, "num_queries": 8},
}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
RESNET = {"model_type": "resnet", "embedding_size": 8, **STAGES}
SPEECH = {"conv_dim": [16] * 3, "conv_stride": [5, 4, 4], "conv_kernel": [10, 4, 4], "num_conv_pos_embeddings": 16}
SPEECH |= {"num_conv_pos_embedding_groups": 2}
SQUARE, CROPPED = {"size": {"height": 64, "width": 64}}, {"size": {"shortest_edge": 72}, "crop_size": 64}
SHORT_SIDE = {"size": {"shortest_edge": 64, "longest_edge": 128}}
BEAMS = {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2, "min_length": 5, "early_stopping": True}
PYRAMID = {"backbone_config": RESNET | {"out_features": ["stage2", "stage3", "stage4"]}}
REAL_TIME = {"encoder_in_channels": [16, 24, 32], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
# By model type: its config beyond `TINY`, its image processor's, its tokenizer's and its generation's.
OWN = {
    "bart": {"generation": BEAMS | {"forced_bos_token_id": 2, "forced_eos_token_id": 3}},
    "beit": {"config": {"num_hidden_layers": 4, "out_indices": [1, 2, 3, 4], "pool_scales": [1, 2]}},
    "bloom": {"tokenizer": {"padding_side": "left", "model_max_length": POSITIONS}},
    "clip": {"images": CROPPED},
    "conditional_detr": {"config": {"backbone_config": RESNET}, "images": SHORT_SIDE},
    "convnext": {"config": STAGES, "images": {"size": {"shortest_edge": 64}}},
    "convnextv2": {"config": STAGES, "images": {"size": {"shortest_edge": 64}}},
    "deformable_detr": {"config": PYRAMID | {"num_feature_levels": 3, "decoder_layers": 2}},
    "deit": {"images": {"size": {"height": 72, "width": 72}, "crop_size": 64}},
    "detr": {"config": {"backbone_config": RESNET}, "images": SHORT_SIDE},
    "dinov2": {"config": {"patch_size": 16}, "images": CROPPED},
    "dpt": {
        "config": {
            "num_hidden_layers": 4,
            "backbone_out_indices": [0, 1, 2, 3],
            "neck_hidden_sizes": [8] * 4,
            "fusion_hidden_size": 8,
        }
    },
    "efficientnet": {"config": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320}},
    "gpt2": {"tokenizer": {"padding_side": "left"}, "generation": {"repetition_penalty": 1.5}},
    "gpt_neox": {"generation": {"no_repeat_ngram_size": 2, "min_new_tokens": 6}},
    "gptj": {"config": {"rotary_dim": 8}, "generation": {"bad_words_ids": [[7], [8, 9]]}},
    "levit": {
        "config": {"hidden_sizes": [16, 24, 32], "num_attention_heads": [2] * 3, "depths": [1] * 3, "key_dim": [8] * 3},
        "images": {"size": {"shortest_edge": 64}, "crop_size": 64},
    },
    "llama": {"tokenizer": {"padding_side": "left", "truncation_side": "left"}},
    "marian": {
        "config": {"decoder_vocab_size": len(VOCABULARY)},
        "generation": {"num_beams": 4, "renormalize_logits": True},
    },
    "mobilenet_v2": {"config": {"depth_multiplier": 0.25}, "images": CROPPED},
    "mobilevit": {
        "config": {"hidden_sizes": [8, 16, 24], "neck_hidden_sizes": [8] * 7, "aspp_out_channels": 8},
        "images": CROPPED,
    },
    "poolformer": {"config": STAGES, "images": {"size": {"shortest_edge": 64}, "crop_size": 64}},
    "qwen2": {"generation": {"num_beams": 2, "repetition_penalty": 1.2}},
    "regnet": {"config": STAGES | {"groups_width": 8}, "images": {"size": {"shortest_edge": 64}}},
    "resnet": {"config": STAGES, "images": {"size": {"shortest_edge": 64}}},
    "rt_detr": {"config": PYRAMID | REAL_TIME},
    "segformer": {"config": STAGES | {"num_attention_heads": [1] * 4, "decoder_hidden_size": 16}},
    "swin": {"config": {"embed_dim": 16, "depths": [1, 1], "num_heads": [2, 2], "window_size": 4}},
    "t5": {"config": {"decoder_start_token_id": 2}, "tokenizer": {"model_max_length": POSITIONS}},
    "mt5": {"tokenizer": {"model_max_length": POSITIONS}},
    "upernet": {
        "config": {
            "backbone_config": RESNET | {"out_indices": [1, 2, 3, 4]},
            "use_auxiliary_head": False,
            "pool_scales": [1, 2],
        }
    },
    "whisper": {
        "config": {"max_source_positions": 50, "max_target_positions": POSITIONS, "begin_suppress_tokens": None}
    },
    "xlnet": {"tokenizer": {"padding_side": "left", "model_max_length": POSITIONS}},
    "yolos": {"config": {"image_size": [64, 64], "num_detection_tokens": 8}, "images": SHORT_SIDE},
    **{name: {"config": SPEECH} for name in ("wav2vec2", "hubert", "wavlm", "data2vec-audio")},
}


def _config(kind, **more):
    config = hf.CONFIG_MAPPING[kind]
    usual = config().to_dict()
    tiny = {key: value for key, value in TINY.items() if key in usual and not isinstance(usual[key], list | tuple)}
    for side in ("text_config", "vision_config") if "vision_config" in usual else ():
        tiny[side] = {key: value for key, value in (TINY | {"patch_size": 16}).items() if key in usual[side]}
    return config(**tiny | OWN.get(kind, {}).get("config", {}) | more)


def _save(auto, kind, folder, **more):
    torch.manual_seed(0)
    model = getattr(hf, f"AutoModel{auto}").from_config(_config(kind, architectures=[], **more))
    with torch.no_grad():
        # As it is initialised, a model gives nearly the same for any input.
        for weights in model.parameters():
            if weights.ndim > 1:
                weights.normal_(0, min(1.2 / weights[0].numel() ** 0.5, 1))
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.weight.fill_(1)
    for key, value in OWN.get(kind, {}).get("generation", {}).items() if model.can_generate() else ():
        setattr(model.generation_config, key, value)
    model.save_pretrained(folder / "model")
    return type(model).from_pretrained(folder / "model").requires_grad_(False)


def _tokenizer(kind, folder, model):
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)]
    settings = {"model_max_length": POSITIONS - 2, "model_input_names": names} | OWN.get(kind, {}).get("tokenizer", {})
    # The generic class, since some architectures would rebuild any other as their own.
    found = hf.TokenizersBackend(
        tokenizer_object=tokenizer().backend_tokenizer, pad_token="[PAD]", unk_token="[UNK]", **settings
    )
    found.save_pretrained(folder / "model")
    return found


def _image_processor(kind, folder):
    name = hf.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[kind]["torchvision"]
    found = getattr(hf, name)(**OWN.get(kind, {}).get("images", SQUARE))
    found.save_pretrained(folder / "model")
    return found


def _clips(folder):
    (folder / "clips").mkdir()
    clips = [
        np.random.default_rng(size).normal(0.02, 0.1, size).astype(np.float32) for size in (9000, 12000, 7001, 15000)
    ]
    for number, clip in enumerate(clips[:2]):
        soundfile.write(folder / "clips" / f"{number}.wav", clip, 16000, "FLOAT")
    return {"data": {"validation": {"audio": "clips"}}}, clips[2:]


def text_classification(kind, folder):
    model = _save("ForSequenceClassification", kind, folder, num_labels=3)
    pipeline = hf.pipeline("text-classification", model, tokenizer=_tokenizer(kind, folder, model), top_k=None)
    return write_texts(folder), against(unseen_texts(), lambda text: pipeline(text, truncation=True)[0], same_classes)


def _score(kind, folder, task, **config):
    model = _save("ForSequenceClassification", kind, folder, num_labels=1, **config)
    encode = partial(_tokenizer(kind, folder, model), truncation=True, return_tensors="pt")
    check = against(list(zip(texts(3), unseen_texts(), strict=False)), lambda pair: model(**encode(*pair)).logits)
    return write_texts(folder, pairs=True) | {"task": task}, check


def token_classification(kind, folder):
    model = _save("ForTokenClassification", kind, folder, id2label=dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"])))
    pipeline = hf.pipeline("ner", model, tokenizer=_tokenizer(kind, folder, model), aggregation_strategy="first")
    return write_texts(folder), against(texts(1), pipeline, same_entities)


def question_answering(kind, folder):
    model = _save("ForQuestionAnswering", kind, folder)
    answer = partial(best_span, model, _tokenizer(kind, folder, model))
    check = against(
        list(zip(texts(3), texts(1), strict=True)),
        lambda pair: answer(*pair),
        lambda got, wanted: got["text"] == wanted,
    )
    return write_texts(folder, pairs=True), check


def text_embedding(kind, folder):
    model = _save("", kind, folder)
    encode = partial(_tokenizer(kind, folder, model), truncation=True, return_tensors="pt")
    if kind == "siglip":
        encode = partial(encode, padding="max_length")

    def embed(text):
        return (
            model.get_text_features(**encode(text)).pooler_output
            if hasattr(model, "text_model")
            else model(**encode(text))[0].mean(1)
        )

    return write_texts(folder) | {"task": "embedding"}, against(unseen_texts(), embed)


def _generation(auto, kind, folder):
    model = _save(auto, kind, folder)
    words = _tokenizer(kind, folder, model)

    def write(text):
        return generated(model, words, words(text, return_tensors="pt", return_token_type_ids=False), 12)

    return write_texts(folder), against(texts(1), write, same_text, max_new_tokens=12)


def image_classification(kind, folder):
    model = _save("ForImageClassification", kind, folder, num_labels=4)
    pipeline = hf.pipeline("image-classification", model, image_processor=_image_processor(kind, folder))
    return write_pictures(folder), against(unseen_pictures(), pipeline, partial(same_classes, tolerance=0.01))


def image_embedding(kind, folder):
    model, processor = _save("", kind, folder), _image_processor(kind, folder)

    def embed(picture):
        return getattr(model, "get_image_features", model)(**processor(picture, return_tensors="pt")).pooler_output

    return write_pictures(folder), against(unseen_pictures(), embed, partial(close, tolerance=0.02))


def detection(kind, folder):
    model = _save("ForObjectDetection", kind, folder, num_labels=3)
    pipeline = hf.pipeline("object-detection", model, image_processor=_image_processor(kind, folder), threshold=0.2)
    check = against(unseen_pictures(), pipeline, partial(same_boxes, threshold=0.2))
    return write_pictures(folder) | {"task": {"name": "detection", "score": 0.2}}, check


def _same_masks(got, wanted):
    masks = {each["label"]: coco.decode(coco.frPyObjects(each["mask"], *each["mask"]["size"])) for each in got}
    agreeing = sum((masks[e["label"]] * (np.asarray(e["mask"]) > 0)).mean() for e in wanted if e["label"] in masks)
    return agreeing > 0.98


def segmentation(kind, folder):
    model = _save("ForSemanticSegmentation", kind, folder, num_labels=4)
    pipeline = hf.pipeline("image-segmentation", model, image_processor=_image_processor(kind, folder))
    return write_pictures(folder), against(unseen_pictures(), pipeline, _same_masks)


def audio_classification(kind, folder):
    model, extractor = _save("ForAudioClassification", kind, folder, num_labels=3), hf.Wav2Vec2FeatureExtractor()
    extractor.save_pretrained(folder / "model")
    recipe, clips = _clips(folder)
    return recipe, against(clips, hf.pipeline("audio-classification", model, feature_extractor=extractor), same_classes)


def ctc(kind, folder):
    letters = ["<pad>", "<unk>", "|", *"ABCDEFGH"]
    model = _save("ForCTC", kind, folder, vocab_size=len(letters))
    (folder / "letters.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    spelling = hf.Wav2Vec2CTCTokenizer(folder / "letters.json", do_lower_case=True)
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), spelling)
    processor.save_pretrained(folder / "model")
    recipe, clips = _clips(folder)

    def transcribe(clip):
        return processor.decode(model(**processor(clip, sampling_rate=16000, return_tensors="pt")).logits[0].argmax(-1))

    return recipe, against(clips, transcribe, same_text)


def whisper(kind, folder):
    model, extractor = _save("ForSpeechSeq2Seq", kind, folder), hf.WhisperFeatureExtractor(chunk_length=1)
    last = len(VOCABULARY) - 1
    marks = {
        "lang_to_id": {"<|en|>": last - 4, "<|de|>": last - 3},
        "task_to_id": {"translate": last - 2, "transcribe": last - 1},
    }
    model.generation_config = hf.GenerationConfig(
        **marks,
        no_timestamps_token_id=last,
        is_multilingual=True,
        language="german",
        task="translate",
        suppress_tokens=[0, 2, *range(last - 4, last + 1)],
        decoder_start_token_id=2,
        eos_token_id=3,
        pad_token_id=3,
    )
    model.save_pretrained(folder / "model")
    extractor.save_pretrained(folder / "model")
    words, (recipe, clips) = _tokenizer(kind, folder, model), _clips(folder)

    def transcribe(clip):
        return generated(model, words, extractor(clip, sampling_rate=16000, return_tensors="pt"), 12)

    return recipe, against(clips, transcribe, same_text, max_new_tokens=12)


SWEEP = [
    (
        "classification, of text",
        text_classification,
        "albert bart bert convbert deberta deberta-v2 distilbert electra gpt2 llama "
        "modernbert mpnet qwen2 roberta t5 xlm-roberta xlnet",
    ),
    (
        "classification, of images",
        image_classification,
        "beit convnext convnextv2 deit efficientnet levit mobilenet_v2 mobilevit poolformer regnet resnet swin vit",
    ),
    ("classification, of audio", audio_classification, "wav2vec2 wavlm"),
    ("regression", partial(_score, task="regression", problem_type="regression"), "bert roberta"),
    ("reranking", partial(_score, task="reranking"), "electra xlm-roberta"),
    ("token-classification", token_classification, "bert deberta-v2 distilbert roberta"),
    ("question-answering", question_answering, "albert bert roberta"),
    ("embedding, of text", text_embedding, "bert clip mpnet siglip"),
    ("embedding, of images", image_embedding, "clip dinov2 siglip vit"),
    ("detection", detection, "conditional_detr deformable_detr detr rt_detr yolos"),
    ("segmentation", segmentation, "beit dpt mobilenet_v2 mobilevit segformer upernet"),
    ("speech-recognition", ctc, "data2vec-audio hubert wav2vec2"),
    ("speech-recognition", whisper, "whisper"),
    (
        "text-generation",
        partial(_generation, "ForCausalLM"),
        "bloom gemma gpt2 gpt_neox gptj llama mistral opt phi qwen2 qwen3",
    ),
    ("text-to-text", partial(_generation, "ForSeq2SeqLM"), "bart marian mt5 pegasus t5"),
]


def cases(data):
    return [
        Case("architectures", kind, task, partial(build, kind))
        for task, build, kinds in SWEEP
        for kind in kinds.split()
    ]
