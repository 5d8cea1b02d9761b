"""Items go through in windows and batches, and each gets the result that it would get alone."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings

import numpy as np
import onnx
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import optimizer
from optimizer import InputError
from optimizer.runtime.engines.onnxruntime import SessionRunner
from optimizer.runtime.grouping import Grouper
from optimizer.runtime.items import Item
from optimizer.runtime.job import JobSettings, length_buckets
from optimizer.runtime.preprocess import Encoded
from optimizer.runtime.preprocess.text_items import texts_of
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.tasks import split_batch, to_plain
from optimizer.runtime.tasks.classification import Classification
from optimizer.runtime.tensors import Tensor
from tests.support import detector, graphs, photos, raw

IDS = [Tensor("input_ids", "int64", ("batch", "sequence"))]
LONG = "shapes: {profiles: {input_ids: &s {min: 1x1, opt: 8x8, max: 8x200}, attention_mask: *s}}"


def review(number):
    return " ".join(raw.WORDS[2 + (number * word) % 4] for word in range(1 + number * 37 % 150))


@pytest.fixture
def moods(project):
    project.run(f"[{LONG}, build]", data=raw.use_moods(project))
    with optimizer.load(project.out) as engine:
        yield engine


@pytest.fixture
def shapes(monkeypatch):
    """The shape of each batch that a session runs."""
    seen, run = [], SessionRunner.run
    monkeypatch.setattr(
        SessionRunner, "run", lambda self, feed: seen.append(min(feed.items())[1].shape) or run(self, feed)
    )
    return seen


def best(results):
    return [(result[0]["label"], pytest.approx(result[0]["score"], abs=1e-5)) for result in results]


def test_texts_are_sorted_into_batches_and_their_results_put_back(moods, shapes):
    texts = list(map(review, range(700)))
    together = moods.predict(texts)
    assert sum(rows * length for rows, length in shapes) < 1.1 * sum(len(text.split()) for text in texts)
    assert max(shapes)[0] == 8 and max(rows * length for rows, length in shapes) <= 1024
    assert together == moods.predict(texts)
    shapes.clear()
    assert best(together) == best(moods.predict(texts, batch_size=1))
    assert {rows for rows, _ in shapes} == {1}


@settings(max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 512), max_size=400), st.booleans())
def test_every_text_is_in_one_batch_that_a_profile_takes(lengths, gpu):
    spans = [{"input_ids": {"min": [1, 6], "opt": most, "max": most}} for most in ([8, 512], [32, 512], [128, 100])]
    job = JobSettings.untuned(gpu=gpu, generates=False, size=0)
    grouper = Grouper(job, IDS, spans, extends=True)
    groups = grouper.group({place: Encoded(None, True, tokens) for place, tokens in enumerate(lengths)})
    assert sorted(place for group in groups for place in group.places) == list(range(len(lengths)))
    for group in groups:
        rows = grouper.padded_size(len(group.places), group.limit)
        assert len(group.places) <= rows <= (128 if group.length <= 100 else 32) and rows * group.length <= job.tokens
        assert max(6, *(lengths[place] for place in group.places)) <= group.length <= 512
        assert not gpu or group.length in length_buckets(2)


@pytest.mark.parametrize(("generates", "batches"), [(False, [[0, 1], [2, 3]]), (True, [[0, 1, 2, 3]])])
def test_a_batch_ends_where_padding_costs_more_than_another_call(generates, batches):
    grouper = Grouper(JobSettings(), IDS, [], extends=not generates, generates=generates)
    groups = grouper.group({place: Encoded(None, True, tokens) for place, tokens in enumerate([40, 30, 20, 18])})
    assert [group.places for group in groups] == batches


def test_an_endless_source_is_read_only_a_little_ahead_and_memory_stays_flat(moods):
    source = itertools.count()
    results = moods.predict_iter(f"a good film {number}" for number in source)
    assert next(source) == 0
    tracemalloc.start()
    peaks = []
    for count in (3000, 12000):
        tracemalloc.reset_peak()
        assert all(result[0]["label"] == "glad" for result in itertools.islice(results, count))
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0] and next(source) < 15000 + 2000
    results.close()
    for thread in threading.enumerate():
        if thread.name.startswith(("optimize-window", "optimize-read", "optimize-run")):
            thread.join(10)
            assert not thread.is_alive()


def test_a_slow_source_gets_its_results_before_a_window_is_full(moods):
    taken = []

    def camera():
        for number in range(200):
            taken.append(number)
            time.sleep(0.02)
            yield "good"

    next(moods.predict_iter(camera()))
    assert len(taken) < 200


def test_a_bad_item_fails_alone_and_after_the_results_before_it(moods):
    items = [*["good"] * 300, 7, "bad", "a " * 300, "good"]
    results = moods.predict(items, errors="return")
    assert [number for number, result in enumerate(results) if "error" in result] == [300, 302]
    assert "items[302]" in results[302]["error"] and results[301][0]["label"] == "sad"
    found = []
    with pytest.raises(InputError, match=r"items\[300\]"):
        found.extend(moods.predict_iter(items))
    assert len(found) == 300

    def failing():
        yield from ("good", "bad")
        raise KeyError("the database went away")

    with pytest.raises(KeyError):
        found.extend(moods.predict_iter(failing()))
    assert len(found) == 302


@pytest.mark.parametrize(
    "options", [{"batch_size": 0}, {"batch_size": 2.5}, {"top_k": 0}, {"errors": "skip"}, {"as_arrays": True}]
)
def test_an_option_that_cannot_be_obeyed_is_refused_at_once(moods, options):
    with pytest.raises(InputError, match=next(iter(options))):
        moods.predict_iter(["good"], **options)


def test_a_classifier_gives_its_best_five_unless_told(project):
    project.run("[build]")
    with optimizer.load(project.out) as engine:
        five, two, ten = (engine.predict(project.samples["x"][:3], **k) for k in ({}, {"top_k": 2}, {"top_k": None}))
    assert [len(results[0]) for results in (five, two, ten)] == [5, 2, 10]
    assert five == [result[:5] for result in ten] and two == [result[:2] for result in ten]
    several = Classification(output="y", multi_label=True, activation="none")
    assert len(several.format_result(np.array([0.9] * 7 + [0.1] * 3))) == 7


@settings(max_examples=50, deadline=None)
@given(st.integers(1, 12), st.sampled_from([None, 1, 3, 40]), st.sampled_from([1.0, np.nan]))
def test_a_batch_of_scores_gives_what_each_row_does(width, top_k, last):
    task = Classification(output="y", activation="sigmoid" if width == 1 else "softmax", top_k=top_k)
    scores = np.random.default_rng(width).integers(0, 4, (5, width)).astype(np.float32)
    scores[-1, -1] = last
    samples = list(split_batch({"y": scores}, {}, None, 5))
    with np.errstate(invalid="ignore"):
        assert task.results(samples) == [to_plain(task.format_result(task.decode(sample))) for sample in samples]


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
def test_a_detector_shows_the_boxes_that_its_gates_judged(project, layout):
    onnx.save(detector.detector(layout), project.folder / "model.onnx")
    detector.write_images(project)
    project.run("[build]", data={"validation": detector.IMAGES})
    files = sorted((project.folder / "images").iterdir())
    with optimizer.load(project.out) as engine:
        judged = map(engine.predictor.processor.task.format_result, engine.predictor.decode(files))
        assert engine.predict(files) == list(judged) == engine.predict([file.read_bytes() for file in files])
        with pytest.raises(InputError, match="`top_k` is for a classifier"):
            engine.predict(files, top_k=3)


def test_a_generator_may_use_its_buffer_again_or_close_its_file(project):
    raw.save_colour_model(project)
    files = raw.write_colours(project)
    project.run("[build]", data=raw.colour_data())

    def frames():
        frame, picture = np.zeros((16, 16, 3), np.uint8), Image.new("RGB", (16, 16))
        for number, path in enumerate(files):
            frame[:] = 200 * np.eye(3)[number % 3]
            picture.paste(Image.fromarray(frame))
            yield from (frame, picture)
            with path.open("rb") as file:
                yield file

    with optimizer.load(project.out) as engine:
        labels = [result[0]["label"] for result in engine.predict_iter(frames())]
    assert labels == [raw.COLOURS[number // 3 % 3] for number in range(72)]


@pytest.mark.parametrize("format", ["JPEG", "GIF", "TIFF"])
def test_a_file_that_is_cut_anywhere_is_a_bad_item_which_holds_no_memory(project, format):
    raw.save_colour_model(project)
    raw.write_colours(project)
    project.run("[build]", data=raw.colour_data())
    more = {} if format == "JPEG" else {"save_all": True, "append_images": [photos.photo(20, 20, 1)]}
    whole = photos.encoded(photos.photo(20, 20), format, **more)
    with optimizer.load(project.out) as engine, warnings.catch_warnings(action="ignore"):
        items = [Item(whole[:end], "cut") for end in range(0, len(whole), 3)]
        errors = [outcome for outcome in engine.predictor.predict(items) if isinstance(outcome, InputError)]
    assert len(errors) > len(items) / 2 and not any(error.__cause__ or error.__traceback__ for error in errors)


def test_the_forms_of_items_that_pipelines_take(tmp_path):
    assert texts_of({"context": "c", "question": "q", "id": 3}) == ("q", "c") and texts_of("é".encode()) == ("é",)
    samples = np.sin(np.arange(800) / 9).astype(np.float32)
    soundfile.write(tmp_path / "clip.wav", samples, 8000, "FLOAT")
    wanted = Recording(tmp_path / "clip.wav", 16000).whole()
    for item in ({"raw": samples, "sampling_rate": 8000}, (tmp_path / "clip.wav").read_bytes()):
        assert np.array_equal(Recording(item, 16000).whole(), wanted)


def test_an_embedder_gives_arrays_when_asked(project):
    net = graphs.Net()
    ids, _ = (net.input(name, ["batch", "sequence"], np.int64) for name in ("input_ids", "attention_mask"))
    data = raw.use_moods(project)
    onnx.save(net.model(last_hidden_state=net.op("Gather", np.eye(6), ids)), project.folder / "model.onnx")
    del data["validation"]["label"], data["validation"]["classes"]
    project.run("[build]", data=data, task="embedding")
    with optimizer.load(project.out) as engine:
        arrays = engine.predict(["a film", "good"], as_arrays=True)
        assert np.stack(arrays).tolist() == engine.predict(["a film", "good"])


def test_ctrl_c_ends_an_endless_job(project):
    project.run(f"[{LONG}, build]", data=raw.use_moods(project))
    pipe = subprocess.PIPE
    with subprocess.Popen(["yes", "a good film"], stdout=pipe) as source:
        command = [sys.executable, "-m", "optimizer", "predict", project.out, "--lines", "-"]
        with subprocess.Popen(command, stdin=source.stdout, stdout=pipe, stderr=pipe, text=True) as job:
            assert "glad" in job.stdout.readline()
            os.kill(job.pid, signal.SIGINT)
            errors = job.communicate(timeout=30)[1]
        source.kill()
    assert (job.returncode, errors) == (130, "Stopped.\n")
