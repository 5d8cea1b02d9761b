"""Cutting recordings, and joining what was heard."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import soundfile

from optimizer.runtime.speech.joining import Segment, join_segments, text_of
from optimizer.runtime.speech.recordings import Recording
from optimizer.runtime.speech.subtitles import subtitles
from optimizer.runtime.speech.windows import Window, cut_at_pauses, cut_evenly

RATE = 8000


def noise(seconds, level=0.1):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE)).astype(np.float32)


def rejoined(windows):
    return np.concatenate([window.samples[round(window.shared * RATE) :] for window in windows])


def test_windows_end_in_pauses_and_overlap_only_where_there_is_none():
    spoken = np.concatenate([part for seconds in (7, 9, 6, 11, 4, 70) for part in (noise(seconds), noise(0.5, 1e-3))])
    windows = list(cut_at_pauses(np.array_split(spoken, 37), 30 * RATE, RATE))
    assert np.array_equal(rejoined(windows), spoken) and max(window.seconds for window in windows) <= 30
    assert 23 < windows[1].start < 23.5 and 39 < windows[2].start < 39.5
    assert [window.shared for window in windows[:4]] == [0, 0, 0, 3]


@pytest.mark.parametrize("seconds", [30.1, 55, 80, 81.3])
def test_even_windows_have_one_length_and_cover_all(seconds):
    windows = list(cut_evenly(np.array_split(samples := noise(seconds), 11), 30 * RATE, RATE))
    assert {window.seconds for window in windows} == {30} and np.array_equal(rejoined(windows), samples)
    assert all(a.start + 30 - b.start == pytest.approx(b.shared) and b.shared >= 5 for a, b in pairwise(windows))


@pytest.mark.parametrize(
    ("first", "second", "wanted"),
    [
        (" We met on the old brid", " in the Old Bridge, at noon.", " We met on the Old Bridge, at noon."),
        (" It is over, she said. So", " So we left.", " It is over, she said. So we left."),
        (" Missy, how can I...", " Let me see, how can I begin?", " Missy, how can I begin?"),
        (" The music began.", " Then he spoke.", " The music began. Then he spoke."),
        ("今天我们在老桥上见面然后一起去吃", "老桥上见面然后一起去吃午饭", "今天我们在老桥上见面然后一起去吃午饭"),
    ],
)
def test_what_two_windows_both_heard_is_written_once(first, second, wanted):
    joined = list(join_segments([(0, [Segment(0, 30, first)]), (3, [Segment(27, 40, second)])]))
    assert text_of(joined) == wanted and (joined[0].start, joined[-1].end) == (0, 40)


def test_words_that_are_said_twice_across_a_pause_stay():
    assert text_of(join_segments([(0, [Segment(0, 1, " Thank you all.")])] * 2)) == " Thank you all." * 2


def test_a_segment_starts_where_a_long_silence_ends():
    window = Window(np.concatenate([noise(12, 1e-3), noise(3)]), RATE, start=100)
    assert (window.onset(100, 115), window.onset(111.5, 115)) == (pytest.approx(111.95, abs=0.1), 111.5)


def test_an_hour_is_read_in_flat_memory(tmp_path):
    with soundfile.SoundFile(tmp_path / "hour.wav", "w", RATE, 1, "PCM_U8") as file:
        for minute in [noise(60)] * 60:
            file.write(minute)
    tracemalloc.start()
    windows = cut_at_pauses(Recording(tmp_path / "hour.wav", 16000).blocks(), 30 * 16000, 16000)
    seconds, peak = sum(window.seconds - window.shared for window in windows), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds == pytest.approx(3600) and peak < 2**25


def test_a_transcript_cannot_break_out_of_its_cue():
    segments = [{"start": 3599.9996, "end": 3661.5, "text": "a <b> &\n\n--> c"}]
    assert subtitles(segments, "vtt") == "WEBVTT\n\n1\n01:00:00.000 --> 01:01:01.500\na &lt;b&gt; &amp; --&gt; c\n"
    assert subtitles(segments, "srt").count("-->") == 1
