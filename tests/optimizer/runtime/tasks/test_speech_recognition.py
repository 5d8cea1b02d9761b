"""A CTC model that hears a letter in each tenth of a second, by how loud that is."""

import numpy as np
import pytest

import optimizer
from optimizer.runtime.errors import InputError
from tests.support.heads import AGAINST_RIGHT, PLAIN
from tests.support.pairs import predict, rejected, validated
from tests.support.speech import RECIPE, TEXTS, listener, write_clip, write_clips


@pytest.fixture(autouse=True)
def clips(project):
    write_clips(project)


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


def test_a_recording_of_any_length_loses_and_doubles_no_letter_where_windows_meet(project):
    manifest, _ = validated(project, listener(), "[shapes, build, parity]", **RECIPE)
    assert project.gates(manifest)["long_recording_error"]["value"] == 0
    text = " ".join(np.random.default_rng(0).choice([*TEXTS, "AAAA"], 200))
    long, short = write_clip(project.folder / "long.wav", text, 8000, 2), write_clip(project.folder / "short.wav", "A")
    with optimizer.load(project.out) as engine:
        assert engine.predict([short, long, np.zeros(16000 * 70)]) == ["A", text, ""]
        assert "".join(engine.stream(long)) == text
        (timed,) = engine.predict([long], timestamps=True)
        with pytest.raises(InputError, match="yields only text"):
            engine.stream(long, timestamps=True)
    segments = timed["segments"]
    assert " ".join(segment["text"] for segment in segments) == timed["text"] == text
    # A letter lasts 0.3 s, the last third of which is blank.
    assert (segments[1]["start"], segments[-1]["end"]) == pytest.approx(
        (0.3 * len(segments[0]["text"]) + 0.3, 0.3 * len(text) - 0.1)
    )


def test_a_release_that_is_not_to_split_refuses_a_long_recording(project):
    data = {"validation": RECIPE["data"]["validation"] | {"split": False}}
    validated(project, listener(), "[build, parity]", **RECIPE | {"data": data})
    with optimizer.load(project.out) as engine:
        assert engine.predict([write_clip(project.folder / "short.wav", "AB")]) == ["AB"]
        with pytest.raises(InputError, match="Cut it into shorter clips"):
            engine.predict([np.zeros(16000 * 3600, np.float32)])


def test_an_engine_that_goes_deaf_late_in_a_window_fails_although_every_clip_is_right(project):
    failure = rejected(project, listener(), listener(frames=100), **RECIPE)
    assert "on a long recording" in failure and "wer rose" not in failure


def test_the_command_writes_subtitles_and_overwrites_none(project):
    validated(project, listener(), **RECIPE | {"task": RECIPE["task"] | {"timestamps": True}})
    clip = write_clip(project.folder / "talks/one.wav", "AB   C")
    cues = "1\n00:00:00,000 --> 00:00:00,500\nAB\n\n2\n00:00:01,500 --> 00:00:01,700\nC\n"
    assert project.main("predict", project.out, clip, "--format", "srt")[:2] == (0, cues)
    assert project.main("predict", project.out, clip, "--no-timestamps")[1] == '"AB C"\n'
    words = "predict", project.out, clip.parent, "--format", "vtt", "--out", project.folder / "subtitles"
    write_clip(clip.with_suffix(".flac"), "C")
    assert project.main(*words)[0] == 0
    assert (project.folder / "subtitles/one.wav.vtt").read_text() == "WEBVTT\n\n" + cues.replace(",", ".")
    assert (project.folder / "subtitles/one.vtt").read_text().endswith("C\n")
    assert "would overwrite" in project.main(*words)[2]
    assert "add --out" in project.main("predict", project.out, clip, clip, "--format", "srt")[2]
    assert (
        "`language` is for a speech model that generates"
        in project.main("predict", project.out, clip, "--language", "en")[2]
    )


def test_a_job_is_timed_on_recordings_that_are_longer_than_a_window(project):
    text = " ".join(TEXTS * 3)
    write_clip(project.folder / "clips" / "long.wav", text)
    project.file("clips/metadata.csv", f"file_name,transcription\nlong.wav,{text}\n")
    (engine,) = validated(project, listener(), "[shapes, build, parity, benchmark]", **RECIPE)[0]["engines"]
    assert sum(engine["benchmark"]["stages"].values()) == pytest.approx(1)
