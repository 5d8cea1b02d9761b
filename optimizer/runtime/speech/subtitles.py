"""A transcript's segments as SubRip or WebVTT."""

import html
from collections.abc import Mapping, Sequence
from typing import Any


def _clock(seconds: float, mark: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"


def subtitles(segments: Sequence[Mapping[str, Any]], form: str) -> str:
    cues = ["WEBVTT\n"] if form == "vtt" else []
    for number, segment in enumerate(segments, 1):
        # A blank line would end the cue, and an arrow would start another. SubRip has no way to escape one.
        text = " ".join(segment["text"].split())
        text = html.escape(text, quote=False) if form == "vtt" else text.replace("-->", "--\N{WORD JOINER}>")
        start, end = (_clock(segment[key], "." if form == "vtt" else ",") for key in ("start", "end"))
        cues.append(f"{number}\n{start} --> {end}\n{text}\n")
    return "\n".join(cues)
