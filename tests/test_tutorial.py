"""The tutorial and the README's first example do what they say, when followed as they are written.

A `yaml` block is a file, named by the comment on its first line. `sh` and `python` blocks are run. A `text` block is
part of what the block before it printed.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.support import detector, server
from tests.support.pages import blocks
from tests.support.project import ROOT, Project

# A size or a measurement, which differs between machines. Whole numbers must be as the page has them.
FIGURE = r"[+-]?\d+(?:\.\d+)?(?:%| ms| kB)|[+-]?\d+\.\d+"


def general(line):
    """`line` without its figures and its alignment."""
    return " ".join(re.sub(FIGURE, "N", line).split())


class Reader:
    """Follows a page, in a folder that stands for a clone."""

    def __init__(self, clone):
        shutil.copytree(ROOT / "examples", clone / "examples")
        self.folder = clone
        self.environment = Project.environment(clone) | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "OPTIMIZE_CACHE_DIR": str(clone / "cache"),
        }
        self.printed = []
        self.exit_codes = []

    def follow(self, page):
        for language, text in page:
            getattr(self, language)(text)

    def execute(self, *command, exit_code=0):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, cwd=self.folder, env=self.environment, timeout=300, check=False, **streams)
        assert done.returncode == exit_code, done.stdout
        self.printed.append(done.stdout)
        self.exit_codes.append(done.returncode)

    def yaml(self, text):
        (self.folder / text.splitlines()[0].removeprefix("# ")).write_text(text, encoding="utf-8")

    def python(self, text):
        self.execute(sys.executable, "-c", text)

    def sh(self, text):
        for line in text.splitlines():
            if line.startswith("cd "):
                self.folder /= line.removeprefix("cd ")
            else:
                stated = re.search(r"# exits with (\d)", line)
                self.execute("sh", "-c", line, exit_code=int(stated[1]) if stated else 0)

    def text(self, text):
        """The lines must have been printed in this order. `...` stands for the rest of a line, or for any lines."""
        printed = map(general, self.printed[-1].splitlines())
        for shown in map(general, text.splitlines()):
            if shown not in ("", "..."):
                pattern = re.escape(shown).replace(re.escape("..."), ".*")
                assert any(re.fullmatch(pattern, line) for line in printed), f"no `{shown}` in:\n{self.printed[-1]}"

    def top1(self):
        """Each top-1 accuracy that a closing table showed, in percent."""
        return [float(value) for value in re.findall(r"top-1 ([\d.]+)% \(", "".join(self.printed))]


@pytest.fixture
def reader(tmp_path):
    return Reader(tmp_path)


def test_the_tutorial_goes_through_a_failed_gate_to_a_served_engine(reader):
    reader.follow(blocks("docs/tutorial.md"))
    assert reader.exit_codes.count(1) == 1
    failed, fixed, verified = reader.top1()
    assert failed < 30 and fixed == verified > 99
    assert list(reader.folder.glob("out/digits/packages/*/digits/1/model.onnx"))


def test_the_readme_goes_from_a_detector_to_a_served_result(reader, project):
    """A tiny detector stands in for its YOLOv5n."""
    (_, building), (_, table), (_, serving), (_, reply) = blocks("README.md")[:4]
    onnx.save(detector.detector(), reader.folder / "yolov5n.onnx")
    detector.write_images(project)
    shutil.move(project.folder / "images", reader.folder / "coco/images")
    shutil.move(project.folder / "coco.json", reader.folder / "coco/instances.json")
    reader.sh(building)
    header, *_, verdict = table.splitlines()
    reader.text(f"{header}\n{verdict}")
    release, route = re.fullmatch(
        r"optimize serve (\S+) &\ncurl --data-binary @\S+ localhost:8000(\S+)\n", serving
    ).groups()
    with server.serve(project, reader.folder / release) as running:
        got = json.load(running.send(route, (reader.folder / "coco/images/0.png").read_bytes()).getresponse())
    assert [box.keys() for box in got["results"][0]] == [json.loads(reply)["results"][0][0].keys()] * 4


def test_the_demo_reads_its_pictures_right_and_warns_of_nothing(reader):
    commands = re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    reader.sh(commands.replace("\t$(BIN)/", ""))
    # How fast it is on a busy host is no matter for a test.
    assert not [line for line in "".join(reader.printed).split("\n") if "warning" in line and "slower" not in line]
    results = list(map(json.loads, reader.printed[-1].splitlines()))
    assert len(results) == 5
    assert all(Path(each["item"]).parent.name == each["result"][0]["label"] for each in results)
