from types import SimpleNamespace

import pytest

from optimizer.packaging.versions import DEEPSTREAM, SHIPPED, TRITON, compatibility_warning, latest_compatible


def engine(runtime, **settings):
    return SimpleNamespace(description=SimpleNamespace(runtime=runtime, settings=settings))


def assert_says(warning, said):
    assert said in warning if said else warning is None


@pytest.fixture
def three_releases(monkeypatch):
    rows = {
        "30.01": ("10.8.0.43", "1.20.1", None),
        "30.02": ("10.14", "1.23.2", "2025.4.1"),
        "30.03": (None, None, None),
    }
    monkeypatch.setitem(SHIPPED, TRITON, rows)


@pytest.mark.parametrize(
    ("runtime", "said"),
    [
        ("tensorrt 10.3.0.26", None),
        ("tensorrt 10.3.0", None),
        ("tensorrt 10.3.0.post1", None),
        ("tensorrt 10.3.0.25", "cannot load"),
        ("tensorrt 10.3.1.26", "cannot load"),
        ("tensorrt 10.2.0.26", "cannot load"),
        ("tensorrt 8.3.0.26", "cannot load"),
    ],
)
def test_a_plan_needs_the_build_of_tensorrt_that_made_it(runtime, said):
    assert_says(compatibility_warning(engine(runtime), TRITON, "24.08"), said)


@pytest.mark.parametrize(
    ("built", "release", "said"),
    [
        ("10.8.0.43", "25.06", None),
        ("10.8.0.43", "26.01", None),
        ("10.8.0.43", "26.08", None),
        ("11.0.0.114", "26.08", None),
        ("8.6.1", "25.06", None),
        ("8.6.1", "26.08", "unknown"),
        ("9.3.0", "26.08", "unknown"),
        ("10.14.1.48", "25.06", "cannot load"),
        ("11.0.0.114", "25.06", "cannot load"),
    ],
)
def test_a_version_compatible_plan_loads_in_the_later_versions_that_tensorrt_promises(built, release, said):
    assert_says(compatibility_warning(engine(f"tensorrt {built}", version_compatible=True), TRITON, release), said)


@pytest.mark.parametrize(
    ("runtime", "said"),
    [
        ("onnxruntime 1.9.0", None),
        ("onnxruntime 1.23.2", None),
        ("onnxruntime 1.32.0", "Triton 26.01 has onnxruntime 1.23.2 on x86, and may not load"),
        ("openvino 2024.6.0", None),
        ("openvino 2026.0.0", "Triton 26.01 has openvino 2025.4.1 on x86, and may not load"),
    ],
)
def test_other_runtimes_load_the_engines_of_earlier_versions(runtime, said):
    assert_says(compatibility_warning(engine(runtime), TRITON, "26.01"), said)


@pytest.mark.usefixtures("three_releases")
@pytest.mark.parametrize(
    ("runtime", "release"),
    [
        ("onnxruntime 1.20.1", "30.03"),
        ("onnxruntime 1.20.1", "31.01"),
        ("openvino 2024.0.0", "30.01"),
        ("tensorrt 10.14.1.48", "30.02"),
        ("onnxruntime nightly", "30.02"),
    ],
)
def test_a_named_release_is_not_called_suitable_where_a_version_is_unknown(runtime, release):
    assert "unknown" in compatibility_warning(engine(runtime), TRITON, release)


@pytest.mark.usefixtures("three_releases")
@pytest.mark.parametrize(
    ("runtime", "release"),
    [
        ("onnxruntime 1.20.1", "30.02"),
        ("onnxruntime 1.32.0", None),
        ("tensorrt 10.8.0.43", "30.01"),
        ("tensorrt 10.14.1.48", None),
    ],
)
def test_the_latest_compatible_release_is_known_to_load_the_engine(runtime, release):
    assert latest_compatible(engine(runtime), TRITON) == release
    assert_says(compatibility_warning(engine(runtime), TRITON, None), None if release else "no known release")


@pytest.mark.usefixtures("three_releases")
def test_with_no_suitable_release_the_warning_names_the_newest_known_and_the_way_out():
    assert compatibility_warning(engine("onnxruntime 1.32.0"), TRITON, None) == (
        "no known release of Triton is sure to load an engine of onnxruntime 1.32.0. "
        "The newest whose onnxruntime is known, 30.02, has 1.23.2 on x86. Build it in the server's container"
    )


@pytest.mark.parametrize("release", [None, "26.01", "31.01"])
def test_no_release_of_triton_ships_litert(release):
    litert = engine("ai-edge-litert 2.4.1")
    assert latest_compatible(litert, TRITON) is None
    assert "no release of Triton ships ai-edge-litert" in compatibility_warning(litert, TRITON, release)


@pytest.mark.parametrize("server", [TRITON, DEEPSTREAM])
def test_the_table_lists_the_oldest_release_first(server):
    assert list(SHIPPED[server]) == sorted(SHIPPED[server], key=float)
