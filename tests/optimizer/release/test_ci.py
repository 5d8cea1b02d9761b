from xml.etree import ElementTree

from tests.support import graphs


def test_junit_and_markdown_are_written_for_failures_and_keep_text_as_text(project):
    net, name = graphs.Net(), "<b>|[x](y)@me\x01"
    project.use(
        net.model(**{"y": (x := net.op("Relu", net.input("x", ["batch", 3, 16, 16]))), name: net.op("Neg", x)}),
        graphs.images,
    )
    project.write("[fp16, build, parity: {metrics: {max_abs_error: {max: 0}}}]")
    files = ("--junit", project.folder / "gates.xml", "--summary", project.folder / "gates.md")
    assert project.main("run", project.path, "--out", project.out, *files)[0] == 1
    suite = ElementTree.parse(files[1]).find("testsuite")
    assert suite.get("failures") == "2" == str(len(suite.findall("testcase/failure")))
    assert name[:-1] in suite.findall("testcase/failure")[1].get("message")
    assert not any(markup in files[3].read_text() for markup in ("<b>", "[x]", "@me", "b>|"))
    project.write("[biuld]")
    assert project.main("run", project.path, *files)[0] == 2
    assert "biuld" in ElementTree.parse(files[1]).find("testsuite/testcase/error").text


def test_a_run_is_logged_to_mlflow(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    uri = f"sqlite:///{project.folder / 'mlflow.db'}"
    assert project.main("run", project.write("[build]").path, "--out", project.out, "--mlflow", uri)[0] == 0
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("recipe").experiment_id])
    assert (run.info.status, run.data.metrics["build/onnxruntime-cpu/top1"]) == ("FINISHED", 1)
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"manifest.json", "report.html"}
