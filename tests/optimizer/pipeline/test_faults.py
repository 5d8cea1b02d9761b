"""After each fault the last good release is whole, and the next run resumes and gives the same engine."""

import os
import signal
import subprocess
import time

import psutil
import pytest

import optimizer
from optimizer.release import folders
from optimizer.runtime import digests
from tests.support.programs import tool, wait_for

PASSES = "[calibrate, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]"
LOADER = """
import ctypes, os, pathlib, resource, signal, subprocess, time
import numpy as np
def load_data():
    if fault := os.environ.get("FAULT"):
        exec(fault)
    yield {"x": np.ones((8, 3, 16, 16), np.float32)}
"""


@pytest.fixture
def released(isolated):
    """A project with a good release, and a recipe that is about to replace it."""
    isolated.run("[build]")
    return isolated.write(PASSES)


def start(project, **options):
    return subprocess.Popen(project.command(), stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **options)


def until(process, words):
    assert any(words in line for line in process.stderr)


def clean_digest(project):
    return project.run(options={"cache_dir": project.folder / "fresh", "out": project.folder / "clean"})["engines"][0][
        "sha256"
    ]


def with_loader(project, passes="[build]"):
    project.file("load.py", LOADER)
    return project.write(passes, data="{validation: {loader: load.py}}")


def gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def test_kill_9_as_each_step_starts_and_ends(released):
    for words in ("started  calibrate", "ran      calibrate", "started  build", "ran      build", "ran      parity"):
        with start(released) as process:
            until(process, words)
            workers = psutil.Process(process.pid).children(recursive=True)
            process.kill()
        wait_for(lambda workers=workers: gone(workers), 20)
        assert optimizer.verify(released.out)["status"] == "validated"
    manifest = released.run()
    assert not released.ran(manifest)
    assert manifest["engines"][0]["sha256"] == clean_digest(released)
    assert not list(released.cache.glob("runs/*"))


def test_a_kill_between_any_two_writes_of_a_release_leaves_one_whole(project, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(method):
        def call(self, name, *content):
            nonlocal left
            if (left := left - 1) == 0:
                raise Killed
            method(self, name, *content)

        return call

    left, seen = -1, set()
    for name in ("write", "remove"):
        monkeypatch.setattr(folders.LocalFolder, name, dying(getattr(folders.LocalFolder, name)))
    for moment in range(1, 9):
        project.run("[build]")
        assert set(folders.LocalFolder(project.out).names()) == {"manifest.json", *project.manifest()["files"]}
        left = moment
        with pytest.raises(Killed):
            project.run("[fp16, build]")
        seen.add(optimizer.verify(project.out, run=True)["engines"][0]["asked"])
    assert seen == {"fp32", "fp16"}


def test_ctrl_c_leaves_no_process_behind(released):
    environment = os.environ | {"FAULT": "subprocess.run(['sleep', '100'])"}
    with start(with_loader(released), env=environment, start_new_session=True) as process:
        wait_for(lambda: any(p.name() == "sleep" for p in psutil.Process(process.pid).children(recursive=True)))
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        assert ("Traceback" in process.stderr.read(), process.wait()) == (False, 130)
    wait_for(lambda: gone(children), 5)
    assert optimizer.verify(released.out)["status"] == "validated"


def test_nothing_outlives_a_killed_parent_while_native_code_holds_the_interpreter(isolated):
    fault = "os.system('sleep 100 & echo $! > pid.tmp; mv pid.tmp pid'); ctypes.PyDLL(None).sleep(100)"
    with start(with_loader(isolated), env=os.environ | {"FAULT": fault}) as process:
        wait_for((isolated.folder / "pid").exists)
        detached = psutil.Process(int((isolated.folder / "pid").read_text()))
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: gone([detached, *children]), 8)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("os.fork() and ctypes.string_at(0); time.sleep(100)", "crashed with SIGSEGV"),
        ("time.sleep(100)", "passed its `timeout` of 8 s"),
    ],
    ids=["segfault", "segfault with a forked child", "timeout"],
)
def test_a_judge_that_dies_is_exit_3_with_a_log_and_a_report(isolated, body, message):
    isolated.file("after.py", f"import ctypes, os, time\ndef f(outputs):\n    {body}\n")
    isolated.write("[build, parity: {timeout: 8, postprocess: 'after.py:f'}]")
    done = isolated.spawn("--junit", isolated.folder / "junit.xml")
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (3, True, False)
    assert list(isolated.failed.glob("logs/parity*.log"))
    assert message in (isolated.folder / "junit.xml").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ctypes.string_at(0)", "crashed with SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "when memory runs out"),
        ("resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)); np.ones(2**30)", "ran out of memory"),
        ("time.sleep(100)", "passed its `timeout` of 8 s"),
    ],
    ids=["segfault", "killed for memory", "refused memory", "timeout"],
)
def test_a_step_that_dies_is_exit_3_with_a_log(released, fault, message):
    before = digests.listing(released.out)
    done = with_loader(released, "[fp16, build, parity: {timeout: 8}]").spawn(env=os.environ | {"FAULT": fault})
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (3, True, False)
    assert (released.failed / "logs" / "load-validation.log").exists()
    assert digests.listing(released.out) == before
    assert {"fp16", "build"} <= released.ran(released.run())


@pytest.mark.parametrize(("full", "size"), [("cache", "300k"), ("out", "160k")])
def test_a_full_disk(released, full, size):
    """A real, small file system, which only these processes see."""
    folder, wanted = released.folder / full, clean_digest(released)
    script = f'cp -r "$0" "$0.copy" && mount -t tmpfs -o size={size} none "$0" && cp -r "$0.copy/." "$0" || exit 99\n'
    script += '"$@"; status=$?; rm -r "$0.copy"; cp -r "$0" "$0.copy"; exit $status'
    if full == "cache":
        script = script.replace('cp -r "$0.copy/." "$0"', "true")
    done = subprocess.run(
        [tool("unshare"), "-rm", "sh", "-c", script, folder, *released.command()],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "Make room" in done.stderr, "Traceback" in done.stderr) == (3, True, False), done.stderr
    after = released.folder / f"{full}.copy"
    assert optimizer.verify(after if full == "out" else released.out)["engines"][0]["asked"] == "fp32"
    assert released.run(options={"cache_dir" if full == "cache" else "out": after})["engines"][0]["sha256"] == wanted


def test_two_runs_share_a_cache_and_an_output_folder_while_it_is_pruned(released):
    runs = [start(released) for _ in range(2)]
    while any(run.poll() is None for run in runs):
        assert released.main("cache", "prune", "--all")[0] == 0
        time.sleep(0.05)
    assert [(run.returncode, "error" in run.communicate()[1]) for run in runs] == [(0, False)] * 2
    assert optimizer.verify(released.out)["engines"][0]["sha256"] == clean_digest(released)


def test_files_that_are_not_ours_survive_beside_a_release(project):
    project.run("[build]")
    project.fails(optimizer.InputError, "nothing", "[fp16: {exclude: nothing}, build]")
    notes = [project.file(name, "mine") for name in ("out/engines/notes-0123456789ab/a.txt", "out.failed/notes.txt")]
    project.run("[fp16, build]")
    assert all(path.exists() for path in notes)
