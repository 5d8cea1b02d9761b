"""For `fidelity.py`: published models, on real items. `data` is the folder that `docs/benchmarks.md` describes."""

import csv
from functools import partial

import sentence_transformers as st
import soundfile
import timm
import torch
import transformers as hf
from fidelity_cases import (
    Case,
    against,
    best_span,
    close,
    generated,
    same_boxes,
    same_classes,
    same_entities,
    same_text,
)
from PIL import Image


def _sentences(data):
    lines = [line.strip() for line in (data / "wikitext2" / "test.txt").read_text(encoding="utf-8").splitlines()]
    return [line for line in lines if len(line) > 100]


def _texts(data, folder, *, pairs=False, long=True):
    """Return the recipe's data, and other items."""
    lines = [" ".join(line.split()[: 12 + 5 * (n % 7)]) for n, line in enumerate(_sentences(data))]
    with (folder / "texts.csv").open("w", encoding="utf-8") as file:
        csv.writer(file).writerows([("first", "second"), *zip(lines[:8], lines[8:16], strict=True)])
    items = [*lines[20:26], "Zoë didn't pay  $5 in São Paulo.", *[" ".join(_sentences(data)[30:45])] * long]
    validation = {"text": "texts.csv", "column": ["first", "second"][: 1 + pairs]}
    return {"data": {"validation": validation}}, [("Who wrote it?", item) for item in items] if pairs else items


def _pictures(data):
    files = sorted((data / "coco").rglob("*.jpg"))
    pictures = [Image.open(file).convert("RGB") for file in files[-4:]]
    pictures += [pictures[0].resize((900, 401)), pictures[1].resize((233, 500))]
    return {"data": {"validation": {"images": str(data / "imagenet" / "calibration"), "limit": 4}}}, pictures


def _clips(data):
    files = sorted(path for path in (data / "speech").rglob("*") if path.suffix in (".flac", ".wav", ".ogg"))
    return {"data": {"validation": {"audio": str(data / "speech"), "limit": 3}}}, [
        soundfile.read(f, dtype="float32")[0] for f in files[-4:]
    ]


def embedder(name, data, folder):
    recipe, items = _texts(data, folder)
    return recipe, against(items, st.SentenceTransformer(name, device="cpu").encode)


def onnx_embedder(name, data, folder):
    recipe, items = _texts(data, folder)
    model = st.SentenceTransformer(name.replace("Xenova", "sentence-transformers"), device="cpu")
    # This copy has no `modules.json`, so its limit is the tokenizer's, and nothing says to normalise.
    model.max_seq_length = 512
    return recipe | {"task": "embedding"}, against(items, st.SentenceTransformer(modules=list(model)[:2]).encode)


def cross_encoder(name, data, folder):
    recipe, items = _texts(data, folder, pairs=True)
    return recipe, against(items, st.CrossEncoder(name, device="cpu").predict)


def text_classifier(name, data, folder):
    recipe, items = _texts(data, folder)
    pipeline = hf.pipeline("text-classification", name, top_k=None, truncation=True)
    return recipe, against(items, lambda text: pipeline(text)[0], same_classes)


def tagger(name, data, folder):
    recipe, items = _texts(data, folder, long=False)
    return recipe, against(items, hf.pipeline("ner", name, aggregation_strategy="first"), same_entities)


def reader(name, data, folder):
    recipe, items = _texts(data, folder, pairs=True, long=False)
    answer = partial(
        best_span, hf.AutoModelForQuestionAnswering.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    )
    return recipe, against(items, lambda pair: answer(*pair), lambda got, wanted: got["text"] == wanted)


def writer(auto, name, data, folder):
    recipe, items = _texts(data, folder, long=False)
    model, words = auto.from_pretrained(name, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(name)
    write = partial(generated, model, words, count=60)
    return recipe, against(
        items[-3:], lambda text: write(words(text, return_tensors="pt")), same_text, max_new_tokens=60
    )


def image_classifier(name, data, folder):
    recipe, items = _pictures(data)
    return recipe, against(
        items, hf.pipeline("image-classification", name, top_k=1), partial(same_classes, tolerance=0.02)
    )


def timm_classifier(name, data, folder):
    recipe, items = _pictures(data)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def same(got, wanted):
        return close([each["score"] for each in got], wanted.sort(descending=True).values[0, : len(got)])

    return recipe, against(items, lambda picture: model(transform(picture)[None]).softmax(1), same)


def image_embedder(name, data, folder):
    recipe, items = _pictures(data)
    model, processor = (
        hf.AutoModel.from_pretrained(name).requires_grad_(False),
        hf.AutoImageProcessor.from_pretrained(name),
    )
    embed = getattr(model, "get_image_features", model)
    return recipe, against(
        items,
        lambda image: embed(**processor(image, return_tensors="pt")).pooler_output,
        partial(close, tolerance=0.02),
    )


def text_tower(name, data, folder):
    recipe, items = _texts(data, folder)
    model = hf.AutoModel.from_pretrained(name).requires_grad_(False)
    encode = partial(hf.AutoTokenizer.from_pretrained(name), padding="max_length", truncation=True, return_tensors="pt")
    return recipe, against(items, lambda text: model.get_text_features(**encode(text)).pooler_output)


def detector(name, data, folder):
    recipe, items = _pictures(data)
    return recipe, against(
        items[2:], hf.pipeline("object-detection", name, threshold=0.5), partial(same_boxes, threshold=0.5)
    )


def transcriber(name, data, folder):
    recipe, clips = _clips(data)
    processor = hf.AutoProcessor.from_pretrained(name)
    model = (hf.AutoModelForSpeechSeq2Seq if "whisper" in name else hf.AutoModelForCTC).from_pretrained(name)

    def transcribe(clip):
        inputs = processor(clip, sampling_rate=16000, return_tensors="pt")
        if model.can_generate():
            return processor.decode(model.generate(**inputs)[0], skip_special_tokens=True)
        return processor.decode(model(**inputs).logits[0].argmax(-1))

    return recipe, against(clips, transcribe, same_text)


MODELS = [
    ("embedding, of text", embedder, "sentence-transformers/all-MiniLM-L12-v2"),
    ("embedding, of text", embedder, "sentence-transformers/all-mpnet-base-v2"),
    ("embedding, of text", embedder, "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    ("embedding, of text", embedder, "intfloat/e5-small-v2"),
    ("embedding, of text", onnx_embedder, "Xenova/all-MiniLM-L6-v2"),
    ("embedding, of text", text_tower, "google/siglip-base-patch16-224"),
    ("embedding, of images", image_embedder, "google/siglip-base-patch16-224"),
    ("embedding, of images", image_embedder, "facebook/dinov2-small"),
    ("reranking", cross_encoder, "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ("classification, of text", text_classifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    ("classification, of text", text_classifier, "facebook/bart-large-mnli"),
    ("classification, of images", image_classifier, "microsoft/resnet-50"),
    ("classification, of images", timm_classifier, "timm/resnet18.a1_in1k"),
    ("token-classification", tagger, "dslim/bert-base-NER"),
    ("question-answering", reader, "distilbert/distilbert-base-cased-distilled-squad"),
    ("detection", detector, "facebook/detr-resnet-50"),
    ("speech-recognition", transcriber, "openai/whisper-tiny"),
    ("speech-recognition", transcriber, "facebook/wav2vec2-base-960h"),
    ("text-generation", partial(writer, hf.AutoModelForCausalLM), "distilbert/distilgpt2"),
    ("text-to-text", partial(writer, hf.AutoModelForSeq2SeqLM), "google-t5/t5-small"),
]


def _build(build, name, data, folder):
    recipe, check = build(name, data.absolute(), folder)
    return recipe | {"model": f"hf://{name}"}, check


def cases(data):
    return [Case("published", name, task, partial(_build, build, name, data)) for task, build, name in MODELS]
