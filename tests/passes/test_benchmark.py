from optimizer import GateError


def test_benchmark_reports_percentiles_and_gates(project):
    error = project.fails(
        GateError,
        "`min_speedup: .*` would have passed",
        "[build, benchmark: {seconds: 0.1, min_speedup: 50, batch_sizes: [2]}]",
    )
    found = error.manifest["engines"][0]["benchmark"]
    times = found["end_to_end"]
    assert 0 < times["p50_ms"] <= times["p90_ms"] <= times["p99_ms"]
    assert times["fp32"]["runs"] > 0
    assert [entry["batch"] for entry in (found, *found["sweep"])] == [8, 2]
