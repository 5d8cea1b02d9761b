"""Result N belongs to item N, an item of the wrong type is refused, and a large one costs no more than it must."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import optimizer
from optimizer import InputError
from optimizer.runtime.boxes import Boxes, overlaps
from optimizer.runtime.metrics.box_matching import best_matches
from optimizer.runtime.preprocess import image_files
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.preprocess.text import MAX_CHARACTERS, TEXTS, TOKENIZER, TextPreprocessor
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.tasks.detection import Detection
from optimizer.runtime.tensors import Tensor
from tests.support import graphs, raw
from tests.support.pairs import predict

IDS = [Tensor("input_ids", "int64", ("batch", "sequence"))]


def printed(project, *words):
    code, output, errors = project.main("predict", project.out, *words)
    assert code == 0, errors
    return list(map(json.loads, output.splitlines()))


def use_words(project, task):
    net = graphs.Net()
    ids, _ = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    onnx.save(net.model(last_hidden_state=net.op("Gather", np.eye(6), ids)), project.folder / "model.onnx")
    raw.save_tokenizer(project)
    project.file("texts.txt", "a good film\nbad\na bad film")
    project.run("[build]", data={"validation": {"text": "texts.txt", "tokenizer": "tokenizer.json"}}, task=task)


def test_a_blank_line_keeps_its_place(project):
    use_words(project, "embedding")
    good, bad, blank = predict(project, "good", "bad") + predict(project, "")
    assert printed(project, "--lines", project.file("in.txt", "good\r\n\r\nbad\r\n \r\n")) == [good, blank, bad, blank]
    assert printed(project, "--jsonl", project.file("in.jsonl", '"good"\n\n"bad"\n\n')) == [good, None, bad]


def test_an_item_of_another_type_is_refused(project):
    use_words(project, "embedding")
    for item in ({"text": "good"}, {"good"}, 7, None, ["good", 7], ("good", "film"), project.path):
        with pytest.raises(InputError, match=r"items\[1\].*: an item"):
            predict(project, "bad", item)
    with pytest.raises(InputError, match="has the keys `raw` or `array`, and `sampling_rate`"):
        Recording({"path": "a.wav"}, 16000)


def test_a_table_is_not_read_as_its_columns_names(project):
    import pyarrow

    use_words(project, "embedding")
    with optimizer.load(project.out) as engine, pytest.raises(InputError, match="a list of items"):
        engine.predict(pyarrow.table({"text": ["good"]}))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_later_pages_are_not_dropped(tmp_path, suffix):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(path := tmp_path / f"scan.{suffix}", save_all=True, append_images=[second])
    with Image.open(path) as opened:
        for item in (path, opened):
            with pytest.raises(InputError, match="has several pages or frames"):
                image_files.decode(item, "RGB", pixel_range=None)


@pytest.mark.parametrize("suffix", ["tif", "mpo"])
def test_a_preview_is_no_page(tmp_path, suffix):
    preview = Image.new("RGB", (4, 4))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    Image.new("RGB", (8, 8)).save(path := tmp_path / f"photo.{suffix}", save_all=True, append_images=[preview])
    assert image_files.decode(path, "RGB", pixel_range=None).size == (8, 8)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("gap", [1, 200])
def test_only_the_end_of_a_long_text_that_is_kept_is_tokenised(project, side, gap):
    raw.save_tokenizer(project)
    files = {TOKENIZER: (project.folder / TOKENIZER).read_bytes()}
    preprocessor = TextPreprocessor(files=files, max_length=8, cut_side=side)
    text = (" " * gap).join(np.random.default_rng(0).choice(raw.WORDS[2:], 2000))
    (batch,) = preprocessor.prepare([text], IDS)
    assert batch.feed["input_ids"].tolist() == [preprocessor.tokenizer.encode(text).ids]
    assert len(batch.extras[TEXTS][0, 0]) < len(text) / 20
    with pytest.raises(InputError, match="1,000,000 are read at most"):
        next(preprocessor.prepare(["x" * (MAX_CHARACTERS + 1)], IDS))


@pytest.mark.parametrize("pad", ["longest", "max_length", "none"])
@pytest.mark.parametrize(("side", "mask"), [("left", [0, 0, 0, 1, 1]), ("right", [1, 1, 0, 0, 0])])
def test_a_fixed_input_is_padded_on_the_tokenizers_side(project, pad, side, mask):
    raw.save_tokenizer(project)
    files = {TOKENIZER: (project.folder / TOKENIZER).read_bytes()}
    inputs = [Tensor(name, "int64", ("batch", 5)) for name in ("input_ids", "attention_mask")]
    (batch,) = TextPreprocessor(files=files, pad=pad, pad_side=side).prepare(["a film"], inputs)
    assert batch.feed["attention_mask"].tolist() == [mask]
    assert (batch.feed["input_ids"] != 0).tolist() == [mask]


def test_a_text_in_many_windows_is_held_once_and_has_a_limit(project):
    use_words(project, {"name": "token-classification", "labels": ["O", "O", "B-BAD", "O", "O", "O"]})
    tracemalloc.start()
    first, second = predict(project, "a film " * 20_000 + "bad", "a bad")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [[(each["start"], each["text"]) for each in found] for found in (first, second)] == [
        [(140_000, "bad")],
        [(2, "bad")],
    ]
    assert peak < 50e6
    with pytest.raises(InputError, match="1,000,000 are read at most"):
        predict(project, "a " * MAX_CHARACTERS)


@pytest.mark.parametrize(("shape", "most"), [(("batch", 16000), 1), (("batch", "time"), 600)])
def test_a_clip_that_is_too_long_is_refused_unread(tmp_path, monkeypatch, shape, most):
    soundfile.write(path := tmp_path / "hour.wav", np.zeros(360_000), 100)
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(InputError, match=f"lasts 3600.0 s, and the model takes {most}.0 s"):
        next(AudioPreprocessor().prepare([path], [Tensor("x", "float32", shape)]))


@settings(max_examples=30, deadline=None)
@given(st.integers(0, 2**32), st.integers(0, 900), st.sampled_from([0.05, 0.5, 0.9]))
def test_comparing_only_near_boxes_finds_the_same_matches(seed, count, iou):
    random = np.random.default_rng(seed)

    def draw():
        corners = random.uniform(-20, 100, (count, 2))
        return Boxes(
            np.hstack([corners, corners + random.uniform(1, 60, (count, 2))]),
            np.ones(count),
            random.integers(0, 2, count),
        )

    first, second = draw(), draw()
    shared, wanted = overlaps(first.corners, second.corners) * (first.classes[:, None] == second.classes), []
    for row in shared:
        wanted.append(row.max() if row.max() >= iou else np.nan)
        shared[:, row.argmax()] *= row.max() < iou
    np.testing.assert_allclose(best_matches(first, second, iou)[1], wanted)


def test_more_boxes_than_are_compared_are_refused():
    many = Boxes.of(np.ones((30_001, 6)))
    with pytest.raises(InputError, match="30,001 boxes, and 30,000 are compared at most"):
        Detection().distance(many, many[:5])
