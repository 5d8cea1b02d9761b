import subprocess
import sys
from pathlib import Path

from optimizer import SetupError
from tests.support.programs import free_ports, tool


def test_a_real_cluster_of_two_nodes():
    """A Ray head asks cloud metadata addresses who it is, so it only starts where there is nothing but loopback."""
    script = f'{tool("ip")} link set lo up && exec "$@"'
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("on_ray.py"),
    ]
    done = subprocess.run(
        [tool("unshare"), "-rn", "sh", "-c", script, "sh", *inner],
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_address_where_nothing_answers(project):
    project.fails(SetupError, "no cluster answers", "[build]", {"ray": f"127.0.0.1:{free_ports(1)[0]}"})
