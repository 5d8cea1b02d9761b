def test_select_publishes_one_engine_and_a_losers_failure_does_not_fail_the_run(project):
    passes = """[fp16, build: {id: half}, parity: {metrics: {max_abs_error: {max: 0}}},
                 build: {id: full, needs: export}, select: {needs: [half, full], seconds: 0.1}]"""
    manifest = project.run(passes)
    assert [engine["id"] for engine in manifest["engines"]] == ["full@onnxruntime-cpu"]
    assert manifest["rejected"][0]["selection"] == "it failed its gates"
    assert len(list(project.out.glob("engines/*"))) == 1
