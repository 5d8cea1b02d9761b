"""Whole jobs on a GPU. `tests/run_gpu.sh` runs these."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import optimizer
from optimizer import InputError
from optimizer.runtime.engines import staging
from optimizer.runtime.job import JobSettings
from optimizer.runtime.preprocess import decoders
from optimizer.runtime.preprocess.images import PLACEMENTS, ImagePreprocessor
from optimizer.runtime.preprocess.jpeg import read_jpeg
from tests.support import graphs, photos, raw
from tests.support.server import serve

TARGET = os.environ.get("OPTIMIZE_GPU_TARGET")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("way", photos.WAYS)
def test_nvjpeg_is_near_pillow(way, monkeypatch):
    options, tensor = photos.WAYS[way]
    own = ImagePreprocessor(**options)
    fast = decoders.with_decoder(own, JobSettings(decoder="nvjpeg"), [tensor], 0)
    items = [*photos.plain_jpegs(), photos.encoded(photos.photo(64, 64), progressive=True), *photos.other_files()]
    (wanted,), (got,) = (each.prepare(items, [tensor]) for each in (own, fast))
    assert photos.levels_apart(own, tensor, got.feed["x"], wanted.feed["x"])[0] < 2
    assert np.array_equal(got.feed["x"][-4:], wanted.feed["x"][-4:])
    assert np.allclose(got.extras[PLACEMENTS], wanted.extras[PLACEMENTS])
    monkeypatch.setattr("optimizer.runtime.preprocess.gpu._DECODED_BYTES", 100_000)
    assert np.array_equal(next(fast.prepare(items, [tensor])).feed["x"], got.feed["x"])


def test_what_nvjpeg_refuses_goes_to_pillow():
    options, tensor = photos.WAYS["cropped"]
    own = ImagePreprocessor(**options)
    fast = decoders.with_decoder(own, JobSettings(decoder="nvjpeg"), [tensor], 0)
    whole = photos.encoded(photos.photo(96, 128))
    codes, scan = whole.index(b"\xff\xc4"), whole.index(b"\xff\xda")
    # A camera's motion JPEG leaves out the usual Huffman tables, which Pillow knows.
    frame, two_frames = whole[:codes] + whole[scan:], whole[:codes] + whole[whole.index(b"\xff\xc0") :]
    assert read_jpeg(frame) and read_jpeg(two_frames)
    (wanted,), (got,) = (each.prepare([whole, frame, whole], [tensor]) for each in (own, fast))
    assert np.array_equal(got.feed["x"][1], wanted.feed["x"][1])
    assert 0 < photos.levels_apart(own, tensor, got.feed["x"], wanted.feed["x"])[0] < 2
    with pytest.raises(InputError, match="cannot be read"):
        next(fast.prepare([whole, two_frames], [tensor]))


@pytest.mark.parametrize("size", [staging.STAGED_FROM, 4_816_897, 30_000_001])
def test_a_large_array_reaches_the_device_whole(size):
    from optimizer.runtime.engines import streams

    stream, buffer = streams.Stream(0), streams.Buffer()
    for seed in range(3):
        stream.upload(array := np.random.default_rng(seed).integers(0, 256, size, np.uint8), buffer)
        assert np.array_equal(stream.duplicate(buffer, array.shape, array.dtype), array)


@pytest.mark.parametrize("fold", ["", "fold, "])
def test_images_go_from_files_to_results_on_the_device(project, fold):
    raw.save_colour_model(project)
    files = [path.rename(path.with_suffix(".jpg")) for path in raw.write_colours(project, 48)]
    for path in files:
        path.write_bytes(photos.encoded(photos.Image.open(path), quality=95))
    passes = f"[fp16, {fold}build, parity: {{metrics: {{top1: {{min: 1}}}}}}, tune: {{decoder: nvjpeg}}, benchmark]"
    (built,) = project.run(passes, target=TARGET, data=raw.colour_data())["engines"]
    assert built["job"]["decoder"] == "nvjpeg" and built["benchmark"]["items_per_second"] > 0
    assert max(span["max"][0] for profile in built["profiles"] for span in profile.values()) == 256
    assert "nvidia-nvjpeg==" in (project.out / "requirements.txt").read_text()
    whole = files[0].read_bytes()
    # Its tables are gone.
    broken = whole[:2] + whole[whole.index(b"\xff\xc0") :]
    items = files * 20 + [broken, whole[:-50], files[1]]
    with optimizer.load(project.out) as engine:
        *good, first, second, last = engine.predict(items, errors="return")
        with pytest.raises(InputError, match=r"items\[960\]"):
            engine.predict(items)
    assert [result[0]["label"] for result in (*good, last)] == [path.parent.name for path in (*files * 20, files[1])]
    assert "cannot be read" in first["error"] and "cannot be read" in second["error"]
    with serve(project, project.out) as server, ThreadPoolExecutor(16) as pool:
        bodies = [path.read_bytes() for path in files] * 4
        refused, *replies = pool.map(partial(server.call, "/predict/recipe"), [broken, *bodies])
        assert refused.status == 400
        assert [reply.json["results"][0][0]["label"] for reply in replies] == [path.parent.name for path in files] * 4
        optimizer.verify(project.out, url=server.url, recipe=project.path, cache_dir=project.cache)


def test_texts_in_buckets_give_what_each_gives_alone(project):
    project.use(graphs.transformer(), graphs.tokens)
    raw.save_tokenizer(project)
    texts = [" ".join(raw.WORDS[2 + (n * k) % 4] for k in range(1 + n * 7 % 140)) for n in range(300)]
    project.file("texts.txt", "\n".join(texts[:64]))
    data = {"validation": {"text": "texts.txt", "tokenizer": "tokenizer.json"}}
    (built,) = project.run("[build, tune, benchmark]", target=TARGET, data=data, task="none")["engines"]
    assert built["job"]["buckets"] and len(built["profiles"]) >= 3
    with optimizer.load(project.out) as engine:
        together, alone = engine.predict(texts[:64] * 8), engine.predict(texts[:64], batch_size=1)
    for got, wanted in zip(together, alone * 8, strict=True):
        for name, values in wanted.items():
            assert np.allclose(got[name], values, atol=0.02)
