"""A CTC model that hears a letter in each tenth of a second, by how loud that is."""

import numpy as np
import pytest
import soundfile

from optimizer.runtime.errors import InputError
from tests.support.graphs import Net
from tests.support.heads import AGAINST_RIGHT, PLAIN
from tests.support.pairs import predict, rejected, validated

TOKENS = ["<pad>", "|", "A", "B", "C"]
TEXTS = ["AB CA", "BAA C", "C AB BA", "CAB"] * 3
RECIPE = {
    "data": {"validation": {"audio": "clips", "sampling_rate": 16000}},
    "task": {"name": "speech-recognition", "vocabulary": TOKENS},
}


def listener(levels=(0, 1, 2, 3, 4), late=False):
    net = Net()
    frames = net.op("Reshape", net.input("input_values", ["batch", "samples"]), [0, -1, 1600])
    if late:
        frames = net.op("Pad", frames, [0, 1, 0, 0, -1, 0])
    distances = net.op("Sub", net.op("ReduceMean", frames, [2]), np.array(levels) / 10)
    return net.model(logits=net.op("Mul", net.op("Abs", distances), -100.0))


def write_clip(path, text, rate=16000, channels=1):
    levels = [level for letter in text.replace(" ", "|") for level in (TOKENS.index(letter) / 10,) * 2 + (0,)]
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, np.tile(np.repeat(levels, rate // 10)[:, None], channels), rate)
    return path


@pytest.fixture(autouse=True)
def clips(project):
    rows = ["file_name,transcription"]
    for number, text in enumerate(TEXTS):
        rate, suffix = (8000, 16000, 44100)[number % 3], (".wav", ".flac")[number % 2]
        write_clip(project.folder / "clips" / f"{number}{suffix}", text, rate, channels=1 + number % 2)
        rows.append(f'{number}{suffix},"{text.capitalize()}."')
    project.file("clips/metadata.csv", "\r\n".join(rows).encode("utf-8-sig"))


def test_clips_of_any_rate_are_transcribed_and_scored(project):
    manifest, gates = validated(project, listener(), **RECIPE)
    assert (project.gates(manifest)["wer"]["value"], {"cer", "transcript_error"} <= gates) == (0, True)
    assert predict(project, write_clip(project.folder / "new.wav", "BB AC", 48000)) == ["BB AC"]


def test_a_tokenizer_is_refused_for_ctc(project):
    validated(project, listener(), **RECIPE)
    task = RECIPE["task"] | {"tokenizer": project.file("tokenizer.json", "{}").name}
    project.fails(InputError, "`tokenizer` is for a model that generates", PLAIN, **RECIPE | {"task": task})


def test_an_engine_that_confuses_two_letters_fails(project):
    assert "wer rose" in rejected(project, listener(), listener((0, 1, 3, 2, 4)), **RECIPE)


def test_letters_that_come_a_frame_late_pass_once_enough_labelled_words_show_no_harm(project):
    assert "decisions" in rejected(project, listener(), listener(late=True), **RECIPE)
    text = " ".join(TEXTS * 15)
    write_clip(project.folder / "clips" / "long.wav", text)
    project.file("clips/metadata.csv", f"file_name,transcription\nlong.wav,{text}\n")
    assert "wer rose" in rejected(project, listener(), listener((0, 1, 3, 2, 4)), **RECIPE)
    assert validated(project, listener(late=True), AGAINST_RIGHT, **RECIPE)[0]["status"] == "validated"


def test_a_row_for_a_missing_clip_is_named(project):
    validated(project, listener(), **RECIPE)
    project.file("clips/metadata.csv", "file_name,transcription\ngone.wav,a\n")
    project.fails(InputError, r"metadata.csv:2: `gone.wav` is not a file", PLAIN, **RECIPE)
