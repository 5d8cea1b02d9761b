import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import optimizer
from optimizer import GateError, InputError
from tests.support import raw
from tests.support.project import ROOT

TOKENS = "{min: [1, 6], opt: [2, 8], max: [4, 12]}"
PROFILED = f"[shapes: {{profiles: {{input_ids: {TOKENS}, attention_mask: {TOKENS}}}}}, build]"


def best(results):
    return [result[0]["label"] for result in results]


def printed(project, *words):
    code, output, errors = project.main("predict", project.out, *words)
    assert code == 0, errors
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def moods(project):
    project.run(PROFILED, data=raw.use_moods(project))
    return project


def test_a_moved_release_needs_nothing_else(moods, tmp_path_factory):
    moved = shutil.move(moods.out, tmp_path_factory.mktemp("elsewhere"))
    shutil.rmtree(moods.folder)
    script = f"""
import socket, sys
socket.socket.connect = None
sys.modules.update(dict.fromkeys(["torch", "transformers", "huggingface_hub"]))
import optimizer
print(optimizer.load({moved!r}).predict(["a good film"])[0][0]["label"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False, cwd=ROOT)
    assert done.stdout == "glad\n", done.stderr


def test_any_number_of_items_gives_what_each_gives_alone(moods):
    texts = ["bad", "a good film a a a a a good", "good"]
    with optimizer.load(moods.out) as engine:
        alone = [engine.predict([text])[0] for text in texts]
        assert best(alone) == ["sad", "glad", "glad"]
        assert engine.predict([]) == []
        assert engine.predict(text for text in texts * 700) == alone * 700


def test_what_it_cannot_take_is_refused_by_name(moods):
    with optimizer.load(moods.out) as engine:
        with pytest.raises(InputError, match=r"items\[9\] \('a a .*input_ids \[1, 13\].* outside every profile"):
            engine.predict(["good"] * 9 + ["a " * 13, "bad"])
        with pytest.raises(InputError, match=r"items\[1\]"):
            engine.predict(["good", 3])
        for single in ("good", {"text": "good"}, None):
            with pytest.raises(InputError, match="takes a list of items"):
                engine.predict(single)


def test_every_file_of_the_task_is_under_the_digests(moods):
    folder = moods.out / moods.manifest()["engines"][0]["task"]
    assert {path.name for path in folder.iterdir()} == {"task.json", "tokenizer.json"}
    for path in [*folder.iterdir(), folder / "tokenizer_config.json"]:
        content = path.read_bytes() if path.exists() else b"{}"
        path.write_bytes(content + b" ")
        for opened in (optimizer.verify, optimizer.load):
            with pytest.raises(GateError, match=path.name):
                opened(moods.out)
        path.write_bytes(content)


def test_the_command_reads_arguments_pairs_files_and_standard_input(moods, monkeypatch):
    wanted = printed(moods, "--engine", "build", "good", "bad film")
    assert best(wanted) == ["glad", "sad"]
    assert printed(moods, "--lines", moods.file("items.txt", "\ufeffgood\r\nbad film\r\n")) == wanted
    assert printed(moods, "--pair", "bad", "film") == wanted[1:]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b'"good"\n["bad", "film"]\n')))
    assert printed(moods, "--jsonl", "-") == wanted
    assert printed(moods, "--lines", moods.file("empty.txt", "")) == []
    for words, message in (
        ([], "exactly one way"),
        (["good", "--pair", "a", "b"], "exactly one way"),
        (["--jsonl", moods.folder / "items.txt"], "items.txt:1: this line is not JSON"),
        (["--lines", moods.file("long.txt", "good\n\n" + "a " * 20)], "long.txt:3"),
    ):
        code, _, errors = moods.main("predict", moods.out, *words)
        assert (code, message in errors) == (2, True), errors


def test_an_engine_with_a_fixed_batch_takes_any_number_of_images(project):
    raw.save_colour_model(project, (4, 3, 16, 16))
    files = raw.write_colours(project)
    project.run("[build]", data=raw.colour_data())
    for count in (1, 4, 11):
        assert best(printed(project, *files[:count])) == (raw.COLOURS * 4)[:count]
    code, output, errors = project.main("predict", project.out, files[0], project.file("notes.png", "text"))
    assert (code, len(output.splitlines())) == (2, 1)
    assert "item 2" in errors
    with optimizer.load(project.out) as engine, pytest.raises(InputError, match="takes a list of items"):
        engine.predict(np.zeros((16, 16, 3), np.uint8))


def test_a_release_that_was_validated_on_arrays_takes_them(project):
    project.run("[build]")
    samples, wanted = project.samples["x"][:3], [str(n) for n in project.expected["y"][:3].argmax(axis=1)]
    with optimizer.load(project.out) as engine:
        assert best(engine.predict(samples)) == best(engine.predict(samples.tolist())) == wanted
        with pytest.raises(InputError, match=r"items\[0\]: it holds 3 samples"):
            engine.predict([samples])
    np.save(project.folder / "one.npy", samples[0])
    assert best(printed(project, project.folder / "one.npy")) == wanted[:1]
