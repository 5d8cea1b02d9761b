"""What the groups of `fidelity.py` share: items, a small tokenizer, and how a release is held against a library."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image

import optimizer

WORDS = "the a cat dog bird sat ran flew on under over mat tree house red old big query passage and was very".split()  # noqa: SIM905
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
VOCABULARY = [*SPECIAL, *WORDS, "##s", "##ing", ".", ",", ":"]


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    task: str
    # From a folder to the recipe's keys, and a function from the release to what is wrong with it.
    build: Callable
    # Transformers and Sentence Transformers are hidden from the run.
    bare: bool = False


def texts(seed, lengths=(3, 9, 5, 14, 7, 4)):
    random, words = np.random.default_rng(seed), [*WORDS, "Cats", "dogs,", "treeing", "zebra."]
    return [" ".join(random.choice(words, length)) for length in lengths]


def pictures(seed, sizes=((130, 90), (64, 64), (75, 110))):
    random = np.random.default_rng(seed)
    patches = (random.integers(0, 256, (height // 5, width // 5, 3), np.uint8) for width, height in sizes)
    return [
        Image.fromarray(patch).resize(size, Image.Resampling.BICUBIC)
        for patch, size in zip(patches, sizes, strict=True)
    ]


def unseen_texts():
    return texts(1, (1, 6, 200, 11))


def unseen_pictures():
    return pictures(1, ((701, 333), (97, 260), (500, 375), (224, 224)))


def write_texts(folder, *, pairs=False):
    rows = [f"{first}\t{second}" for first, second in zip(texts(0), texts(2), strict=True)]
    (folder / "texts.tsv").write_text("\n".join(["first\tsecond", *rows]))
    return {"data": {"validation": {"text": "texts.tsv", "column": ["first", "second"][: 1 + pairs]}}}


def write_pictures(folder):
    (folder / "images").mkdir()
    for number, picture in enumerate(pictures(0)):
        picture.save(folder / "images" / f"{number}.png")
    return {"data": {"validation": {"images": "images"}}}


def tokenizer(**settings):
    from transformers import BertTokenizer

    return BertTokenizer(vocab={token: number for number, token in enumerate(VOCABULARY)}, **settings)


def close(got, wanted, tolerance=2e-3):
    got, wanted = np.asarray(got, float).ravel(), np.asarray(wanted, float).ravel()
    return got.shape == wanted.shape and np.abs(got - wanted).max(initial=0) <= tolerance * np.abs(wanted).max(
        initial=1e-3
    )


def against(items, expected, same=close, **settings):
    """Return a check that the release gives `expected` of each item, alone and in one batch."""

    def check(release):
        with optimizer.load(release) as engine:
            alone, together = (
                [engine.predict([item], **settings)[0] for item in items],
                engine.predict(items, **settings),
            )
        for number, wanted in enumerate(map(expected, items)):
            for got, how in ((alone[number], "alone"), (together[number], "in a batch")):
                if not same(got, wanted):
                    return f"item {number} {how}: {str(got)[:130]} for {str(wanted)[:130]}"
        return None

    return check


def same_classes(got, wanted, tolerance=2e-3):
    """`wanted` is a pipeline's best classes, or all."""
    scores = {each["label"]: each["score"] for each in reversed(got)}
    return all(abs(scores[each["label"]] - each["score"]) <= tolerance for each in wanted)


def same_boxes(got, wanted, threshold):
    """`wanted` is a pipeline's, whose corners are whole. Scores near the threshold may fall on either side."""
    wanted = [each | {"box": list(each["box"].values())} for each in wanted]

    def matched(box, others):
        near = (o for o in others if o["label"] == box["label"] and abs(o["score"] - box["score"]) < 0.02)
        return box["score"] < threshold + 0.02 or any(np.abs(np.subtract(o["box"], box["box"])).max() < 4 for o in near)

    return all(matched(box, wanted) for box in got) and all(matched(box, got) for box in wanted)


def same_entities(got, wanted):
    spans = [(each["entity_group"], each["start"], each["end"]) for each in wanted]
    return [(each["label"], each["start"], each["end"]) for each in got] == spans


def same_text(got, wanted):
    return got.split() == wanted.split()


def generated(model, tokenizer, inputs, count):
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return tokenizer.decode(tokens[start:], skip_special_tokens=True)


def best_span(model, tokenizer, question, context):
    """Return the likeliest span of whole words. Transformers has no pipeline for it."""
    encoded = tokenizer(question, context, return_tensors="pt")
    outputs, inside = model(**encoded), [n for n, side in enumerate(encoded.sequence_ids()) if side == 1]
    starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
    _, first, last = max((starts[a] + ends[b], a, b) for a in inside for b in inside if 0 <= b - a < 15)
    begin, end = (encoded.word_to_chars(encoded.token_to_word(token), sequence_index=1) for token in (first, last))
    return context[begin.start : end.end]
