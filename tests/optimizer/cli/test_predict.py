"""`optimize predict` as a batch job."""

import json
import os
import pty
import subprocess
import sys

import av
import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support import detector, raw

PAGES = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue", "lime")]
LABELS = ["red", "blue", "green"]


@pytest.fixture
def colours(project):
    raw.save_colour_model(project)
    raw.write_colours(project)
    project.run("[build]", data=raw.colour_data())
    return project


def predict(project, *words):
    code, output, errors = project.main("predict", project.out, *words)
    return code, list(map(json.loads, output.splitlines())), errors


def write_video(path, pictures):
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", rate=5, width=32, height=32)
        for picture in (*pictures, None):
            video.mux(stream.encode(picture and av.VideoFrame.from_image(picture)))


def test_a_folder_gives_each_file_by_name_and_says_what_it_passed_over(colours):
    colours.file("images/red/notes.txt", "no picture")
    colours.file("images/.hidden/0.png", "no picture")
    code, lines, errors = predict(colours, colours.folder / "images", "--top-k", "1")
    assert code == 0 and len(lines) == 24 and "passed over (1)" in errors
    assert [line["item"] for line in lines] == sorted(line["item"] for line in lines)
    assert all(
        line.keys() == {"item", "result"} and f"/{line['result'][0]['label']}/" in line["item"] for line in lines
    )
    assert len(predict(colours, lines[0]["item"], "--top-k", "all")[1][0]) == 3
    assert predict(colours, lines[0]["item"], "--named", "--top-k", "1")[1] == lines[:1]
    (colours.folder / "empty").mkdir()
    code, _, errors = predict(colours, colours.folder / "empty")
    assert code == 2 and "holds none of" in errors


@pytest.mark.parametrize("suffix", [".tiff", ".gif", ".pdf", ".mp4"])
def test_each_page_or_frame_gets_its_result(colours, suffix):
    path = colours.folder / f"several{suffix}"
    write_video(path, PAGES) if suffix == ".mp4" else PAGES[0].save(path, save_all=True, append_images=PAGES[1:])
    code, lines, _ = predict(colours, path)
    found = [(line["item"], line["frame"], line["result"][0]["label"]) for line in lines]
    assert code == 0 and found == [(str(path), number, label) for number, label in enumerate(LABELS)]
    assert predict(colours, "--lines", colours.file("in.txt", str(path)), "--named")[1] == lines
    assert predict(colours, "--lines", colours.folder / "in.txt")[0] == 2


def test_it_goes_on_past_bad_items_only_when_told(colours):
    for name in ("a.jpg", "b.mp4", "c.pdf"):
        colours.file(f"images/green/{name}", "damaged")
    code, lines, errors = predict(colours, colours.folder / "images")
    assert (code, len(lines)) == (2, 16) and "a.jpg" in errors
    code, lines, errors = predict(colours, colours.folder / "images", "--keep-going")
    assert (code, len(lines)) == (2, 27) and "3 of 27 items failed" in errors
    assert [line["item"][-5:] for line in lines if "error" in line["result"]] == ["a.jpg", "b.mp4", "c.pdf"]


def test_a_bad_line_keeps_its_place(project):
    project.run("[build]", data=raw.use_moods(project))
    code, lines, errors = predict(
        project, "--jsonl", project.file("in", b'"good"\n{\n"\xff"\n\n"bad"\n'), "--keep-going"
    )
    assert code == 2 and "in:2" in lines[1]["error"] and "in:3: this is not UTF-8" in errors
    assert (lines[0][0]["label"], lines[3], lines[4][0]["label"]) == ("glad", None, "sad")
    for encoding in ("utf-16", "utf-8-sig"):
        named = predict(project, "--lines", project.file("in", "good\r\nbad".encode(encoding)), "--named")[1]
        assert [line["item"] for line in named] == ["good", "bad"]
    assert "--draw is for images" in predict(project, "good", "--draw", project.folder / "drawn")[2]


def test_boxes_are_drawn_and_no_input_is_overwritten(project):
    onnx.save(detector.detector(), project.folder / "model.onnx")
    detector.write_images(project)
    project.run("[build]", data={"validation": detector.IMAGES})
    images, drawn = project.folder / "images", project.folder / "images" / "drawn"
    for _ in range(2):
        code, lines, _ = predict(project, images, images / "0.png", "--draw", drawn)
        assert code == 0 and len(lines) == 17 == len(list(drawn.iterdir()))
    before, after = (np.asarray(Image.open(folder / "0.png")) for folder in (images, drawn))
    for left, top, right, bottom in (np.array(each["box"], int) for each in lines[0]["result"]):
        assert (before != after)[bottom - 1, left:right].any(axis=-1).mean() > 0.9 and top < bottom
    for given in (images, images / "0.png"):
        assert "might overwrite" in predict(project, given, "--draw", images)[2]
    mine = project.file("mine/0.png", (images / "1.png").read_bytes())
    assert "did not draw" in predict(project, images / "0.png", "--draw", mine.parent)[2]
    assert np.array_equal(before, Image.open(images / "0.png"))


def test_a_mask_is_drawn_where_it_lies():
    from optimizer.runtime.drawing import draw

    right_half = {"label": "sky", "area": 3200, "mask": {"size": [80, 80], "counts": [3200, 3200]}}
    changed = np.asarray(draw(Image.new("RGB", (80, 80)), [right_half])).any(axis=-1)
    assert changed[:, 40:].all() and not changed[30:, :40].any()


def test_a_terminal_gets_a_progress_bar_and_the_output_none(project):
    project.run("[build]", data=raw.use_moods(project))
    command = [
        sys.executable,
        "-m",
        "optimizer",
        "predict",
        project.out,
        "--lines",
        project.file("in", "good\n" * 20_000),
    ]
    screen, terminal = pty.openpty()
    environment = os.environ | {"CI": "", "TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, env=environment, check=True)
    assert b"of 20,000" in os.read(screen, 4096) and len(list(map(json.loads, done.stdout.splitlines()))) == 20_000
    os.close(screen)
    os.close(terminal)
