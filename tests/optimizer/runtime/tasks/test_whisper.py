"""A published Whisper on real speech: long recordings, silence, languages and timestamps."""

import csv
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from optimizer import InputError
from optimizer.frameworks import generative, pytorch
from optimizer.frameworks.model_files import ModelFiles
from optimizer.frameworks.stated.generation import read_generation
from optimizer.runtime import Tensor, generation
from optimizer.runtime.engines.runners import FunctionRunner
from optimizer.runtime.items import number_items
from optimizer.runtime.metrics.error_rates import count_edits
from optimizer.runtime.predictor import Predictor
from optimizer.runtime.preprocess.audio import AudioPreprocessor
from optimizer.runtime.processor import Processor
from optimizer.runtime.tasks.speech_recognition import SpeechRecognition

MODEL, SPEECH = "openai/whisper-tiny", Path(os.environ.get("OPTIMIZE_TEST_DATA", ""), "speech")
pytestmark = [pytest.mark.xdist_group("whisper"), pytest.mark.skipif(not SPEECH.is_dir(), reason="needs speech/")]


@pytest.fixture(scope="module")
def transcribe():
    """`predict`, with PyTorch's module as the engine, since an export would take minutes."""
    pytorch.tolerate_torchvision()
    model, files = (
        transformers.WhisperForConditionalGeneration.from_pretrained(MODEL),
        ModelFiles(f"hf://{MODEL}", Path()),
    )
    inputs = [Tensor(name, spec.dtype, spec.shape) for name, spec in generative.input_specs(model).items()]
    names, encode, last = [tensor.name for tensor in inputs], model.model.encoder.forward, []

    def encode_once(features, **others):
        if not (last and torch.equal(last[0], features)):
            last[:] = features, encode(features, **others)
        return last[1]

    model.model.encoder.forward, run = encode_once, pytorch.runner(generative.KvCacheWrapper(model, names), names)
    outputs = [generation.LOGITS, *(generation.present(tensor.name) for tensor in generation.cache_inputs(inputs))]
    task = SpeechRecognition(files={"tokenizer.json": files.file("tokenizer.json").read_bytes()})
    predictor = Predictor.of_model(
        Processor(task, AudioPreprocessor(split=True)),
        FunctionRunner(lambda feed: dict(zip(outputs, run(feed), strict=True))),
        inputs,
        generation=read_generation(files, {}, has_encoder=True)[0],
    )
    return lambda items, **options: list(predictor.with_options(**options).predict(number_items(items, inputs)))


@pytest.fixture(scope="module")
def spoken():
    """The first clips, over a window in all, and their words."""
    rows = list(csv.DictReader((SPEECH / "metadata.csv").read_text().splitlines()))[:11]
    return [soundfile.read(SPEECH / row["file_name"])[0] for row in rows], " ".join(
        row["transcription"] for row in rows
    )


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, 16000 * seconds)


def test_a_long_recording_has_all_its_words_at_their_times(transcribe, spoken):
    clips, words = spoken
    recording = np.concatenate([hiss(45, 1e-3), *clips, np.zeros(16000 * 40)])
    (found,) = transcribe([recording], timestamps=True)
    wrong, total = count_edits(found["text"], words, "words")
    assert wrong / total < 0.2 and abs(len(found["text"].split()) - total) <= 5
    times = [segment[key] for segment in found["segments"] for key in ("start", "end")]
    assert times == sorted(times)
    assert (times[0], times[-1]) == pytest.approx((45, len(recording) / 16000 - 40), abs=1)


def test_speech_that_the_model_passes_over_is_heard_again_in_the_same_language(transcribe, spoken):
    clips = spoken[0]
    two_speakers, cut_short = np.concatenate([clips[7], clips[10]]), np.concatenate(clips[:2])[:100_000]
    first, second = (found["text"] for found in transcribe([two_speakers, cut_short], timestamps=True))
    assert first.count("at hand") == first.count("my lady heard him") == 1
    assert "himself, better than" in second


def test_a_sampled_transcript_holds_no_timestamp(transcribe, spoken):
    assert "<|" not in transcribe(spoken[0][1:2], temperature=1, seed=4)[0]


def test_silence_and_noise_give_no_text(transcribe):
    hum = 0.05 * np.sin(np.arange(80_000) * 2 * np.pi * 60 / 16000)
    assert transcribe([np.zeros(16000), hiss(10, 1e-3), hiss(35, 0.1), hum]) == [""] * 4


def test_a_call_names_the_language_and_the_task(transcribe, spoken):
    clip = spoken[0][1:2]
    english, german = transcribe(clip), transcribe(clip, language="de", max_new_tokens=20)
    assert "account of himself" in english[0] and "account of himself" not in german[0]
    assert "account of himself" in transcribe(clip, language="de", task="translate")[0]
    with pytest.raises(InputError, match="Did you mean `english`"):
        transcribe(clip, language="englsh")
