"""Run by test_ray.py, in a network namespace of its own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from optimizer.pipeline.execution.watchdog import kill_tree
from tests.support import graphs
from tests.support.programs import serving, wait_for

ADDRESS = "127.0.0.1:6379"
PASSES = (
    "[simplify, calibrate, int8, build, inspect, parity: {metrics: {cosine: {min: 0.9}}}, benchmark: {seconds: 0.1}]"
)

# The setting that keeps Ray on 127.0.0.1 leaves `ray start` only a head, so this starts as `ray.cluster_utils` does.
SECOND_NODE = f"""
import time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(node_manager_port=0, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=None)
place = dict(gcs_address="{ADDRESS}", node_ip_address="127.0.0.1", include_log_monitor=False)
node = Node(RayParams(num_cpus=1, num_gpus=0, object_store_memory=200_000_000, **place, **ports), head=False)
print("Ray runtime started")
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Neither node can see the tests' files: an empty file system hides them."""
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
        environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
        ray = Path(sys.executable).with_name("ray")
        subprocess.run([ray, "get-auth-token", "--generate"], env=environment, check=True, capture_output=True)
        hidden = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path_factory.getbasetemp()]
        head = [ray, "start", "--head", "--block", "--include-dashboard=false", "--node-ip-address=127.0.0.1"]
        head += ["--port=6379", "--num-cpus=1", "--object-store-memory=200000000"]
        nodes = []
        for name, command in (("head", head), ("second", [sys.executable, "-u", "-c", SECOND_NODE])):
            log = home / f"{name}.log"
            nodes.append(stack.enter_context(serving([*hidden, *command], log, env=environment, cwd=home)))
            wait_for(lambda log=log: nodes[-1].poll() is not None or "Ray runtime started" in log.read_text())
            assert nodes[-1].poll() is None, log.read_text()
        yield nodes, environment


def on_ray(project, cluster):
    command = project.command("--ray", ADDRESS, "--json")
    return subprocess.Popen(command, env=cluster[1], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finished(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output)


def steps_under(node):
    found = []
    for process in psutil.Process(node.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * ("optimizer.pipeline.execution.worker" in process.cmdline())
    return found


def test_shards_merge_to_the_statistics_and_the_engine_of_one_process(isolated, cluster):
    manifest = finished(on_ray(isolated.use(graphs.cnn(), graphs.images, 200).write(PASSES), cluster))
    assert not isolated.ran(isolated.run())
    alone = isolated.run(options={"cache_dir": isolated.folder / "alone"})
    assert isolated.step(manifest, "calibrate")["notes"]["shards"] == 2
    assert isolated.step(manifest, "calibrate")["outputs"] == isolated.step(alone, "calibrate")["outputs"]
    assert manifest["engines"][0]["sha256"] == alone["engines"][0]["sha256"]


def test_what_no_node_has_is_exit_3_and_not_a_wait(isolated, cluster):
    for top, message in (
        (
            {"passes": "[build]", "target": "{l4: {backend: tensorrt, gpu: L4}}"},
            "needs an NVIDIA L4, and the cluster has",
        ),
        ({"passes": "[build: {cpus: 64}]"}, "64 CPUs"),
    ):
        process = on_ray(isolated.write(**top), cluster)
        assert (message in process.communicate(timeout=120)[1], process.returncode) == (True, 3)


def test_a_budget_that_cannot_be_met_fails_as_a_gate(isolated, cluster):
    passes = "[calibrate, int8: {budget: {max_abs_error: {max: 1e-9}}, max_float: 1%}, build]"
    process = on_ray(isolated.write(passes), cluster)
    assert ("the budget cannot be met" in process.communicate(timeout=120)[1], process.returncode) == (True, 1)


def test_a_run_that_is_stopped_ends_its_steps_on_the_nodes(isolated, cluster):
    def running():
        return [step for node in cluster[0] for step in steps_under(node)]

    process = on_ray(isolated.write("[build, benchmark: {seconds: 300}]"), cluster)
    assert any(line.startswith("started  benchmark") for line in process.stderr)
    wait_for(running)
    process.terminate()
    assert ("Traceback" in process.communicate(timeout=60)[1], process.returncode) == (False, 130)
    wait_for(lambda: not running())


def test_a_worker_and_then_a_whole_node_are_killed_mid_step(isolated, cluster):
    process, node = on_ray(isolated.write(PASSES), cluster), cluster[0][1]
    (step, *_) = wait_for(lambda: steps_under(node))
    step.parent().kill()
    wait_for(lambda: [other for other in steps_under(node) if other != step])
    kill_tree(node.pid)
    alone = isolated.run(options={"cache_dir": isolated.folder / "alone", "out": isolated.folder / "other"})
    assert finished(process)["engines"][0]["sha256"] == alone["engines"][0]["sha256"]
