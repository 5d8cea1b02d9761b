"""Against a real S3-compatible server on loopback."""

import json
import shutil
import socket
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import onnx
import pytest
import s3fs

import optimizer
from optimizer import InputError, SetupError
from optimizer.release import folders
from tests.support import graphs
from tests.support.programs import free_ports, serving, tool, wait_for

pytestmark = pytest.mark.xdist_group("s3")
KEY, SECRET = "tester", "a-secret-for-tests"
PASSES = "[calibrate, int8, build, parity: {metrics: {cosine: {min: 0.9}}}]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("s3"), iter(free_ports(8))
    user = {
        "name": KEY,
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    named = {
        f"{part}.{kind}": next(ports) for part in ("master", "volume", "filer", "s3") for kind in ("port", "port.grpc")
    }
    command = [tool("weed", "seaweedfs/bin"), "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-volume.max=100",
    ]
    command += ["-master.volumeSizeLimitMB=16", *(f"-{name}={port}" for name, port in named.items())]
    endpoint = f"http://127.0.0.1:{named['s3.port']}"
    system = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False)

    def ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", named["s3.port"])).close()
            system.makedirs("tests", exist_ok=True)
            system.pipe_file("tests/ready", b"yes")
            return True

    with serving(command, folder / "log", cwd=folder) as process:
        wait_for(ready)
        yield system, endpoint


@pytest.fixture
def store(server, isolated, monkeypatch):
    settings = {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": server[1],
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return server[0], f"s3://tests/{uuid.uuid4().hex}"


def test_an_empty_machine_gets_full_hits_and_damage_is_a_miss(project, store):
    system, root = store
    first = project.run(PASSES, {"cache_dir": root})
    shutil.rmtree(project.cache)
    assert not project.ran(project.run(options={"cache_dir": root}))
    system.pipe_file(f"{root}/blobs/{first['engines'][0]['sha256']}", b"damaged")
    for ran in ({"build"}, set()):
        shutil.rmtree(project.cache)
        again = project.run(options={"cache_dir": root})
        assert (project.ran(again), again["engines"][0]["sha256"]) == (ran, first["engines"][0]["sha256"])


def test_a_cache_that_is_down_costs_only_time_and_is_filled_later(project, store, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_ports(1)[0]}")
        manifest = project.run(PASSES, {"cache_dir": store[1]})
        assert (manifest["status"], "could not be read" in manifest["warnings"][0]) == ("validated", True)
        project.fails(SetupError, "cannot be reached", options={"out": store[1]})
    project.run(options={"cache_dir": store[1]})
    shutil.rmtree(project.cache)
    assert not project.ran(project.run(options={"cache_dir": store[1]}))


def test_model_data_output_and_baseline_are_urls(project, store):
    (system, root), out = store, f"{store[1]}/out"
    onnx.save(graphs.cnn(), project.folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    for name in ("model.onnx", "weights.bin", "validation.npz"):
        system.put_file(str(project.folder / name), f"{root}/{name}")
    top = {"model": f"{root}/model.onnx", "data": {"validation": {"npz": f"{root}/validation.npz"}}}
    project.run("[build]", {"out": out}, **top)
    manifest = project.run("[fp16, build, regression: {max_slowdown: null}]", {"out": out, "baseline": out}, **top)
    assert manifest["source"]["model"] == top["model"]
    assert optimizer.verify(out, run=True)["engines"][0]["sha256"] == manifest["engines"][0]["sha256"]
    with optimizer.load(out) as engine:
        assert engine.run(project.samples)["y"].shape == (64, 10)
    system.put_file(str(project.folder / "calibration.npz"), f"{root}/validation.npz")
    assert "reference" in project.ran(project.run("[build]", **top))
    project.fails(InputError, "did not write", options={"out": root})
    project.fails(InputError, "missing.onnx does not exist", "[build]", model=f"{root}/missing.onnx")


def test_a_run_waits_for_the_lock_and_takes_over_a_dead_one(isolated, store, monkeypatch):
    system, out = store
    isolated.run("[build]")
    isolated.out = out
    with folders.open_folder(out).locked():
        process = subprocess.Popen(isolated.command(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        assert any("parity" in line for line in process.stderr)
        time.sleep(2)
        assert (process.poll(), system.exists(f"{out}/manifest.json")) == (None, False)
    assert process.wait(60) == 0
    system.pipe_file(f"{out}.lock", b"left by a killed run")
    monkeypatch.setattr(folders, "_LEASE_SECONDS", 1)
    assert isolated.run()["status"] == "validated"


def test_a_living_holder_keeps_its_lock_past_the_lease(store, monkeypatch):
    monkeypatch.setattr(folders, "_LEASE_SECONDS", 1.5)
    events = []

    def hold(_):
        with folders.open_folder(store[1]).locked():
            events.append("in")
            time.sleep(2.5)
            events.append("out")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(hold, range(2)))
    assert events == ["in", "out", "in", "out"]
    assert not store[0].exists(f"{store[1]}.lock")


def test_a_holder_that_lost_its_lock_stops_and_leaves_it_to_the_new_owner(store, monkeypatch):
    system, out = store
    monkeypatch.setattr(folders, "_LEASE_SECONDS", 0.6)
    folder = folders.open_folder(out)
    failed = folder.beside(".failed")
    with folder.locked():
        folder.write("kept", b"ours")
        system.pipe_file(f"{out}.lock", b"another run")
        time.sleep(0.4)
        for change in (lambda: folder.write("new", b""), lambda: folder.remove("kept"), lambda: failed.write("a", b"")):
            with pytest.raises(SetupError, match="lost the folder's lock"):
                change()
    assert (system.cat_file(f"{out}.lock"), folder.names(), failed.names()) == (b"another run", ["kept"], [])
