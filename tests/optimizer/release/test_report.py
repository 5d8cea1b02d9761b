import os
import subprocess
from html.parser import HTMLParser

from PIL import Image

from optimizer.release.report import charts, summary
from tests.support import graphs
from tests.support.programs import tool

HOSTILE = "<script>document.title='run'</script><img src=x>"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_report_renders_in_a_browser_with_its_pictures_and_users_text_as_text(project):
    model = graphs.cnn()
    next(node for node in model.graph.node if node.name == "expand").name = HOSTILE
    project.use(model, graphs.images)
    project.run("[calibrate, int8, build, inspect, parity: {metrics: {cosine: {min: 0.9}}}, benchmark: {seconds: 0.1}]")
    command = [tool("chromium"), "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    command += [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += [f"--user-data-dir={project.folder / 'profile'}", f"--screenshot={project.folder / 'page.png'}"]
    command += ["--window-size=1200,1800", "--dump-dom", (project.out / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert HOSTILE in page.texts
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]
    pictures = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
    for wanted in (
        "The steps",
        "against latency",
        "interval",
        "precision of each",
        "Shares of the error",
        "The values of",
    ):
        assert any(wanted in label for label in pictures), wanted
    colours = {
        colour: count for count, colour in Image.open(project.folder / "page.png").convert("RGB").getcolors(2**20)
    }
    assert colours[0x25, 0x63, 0xB0] > 10_000


def test_names_of_engines_that_score_alike_get_a_line_each():
    close = [("fp32-engine@openvino", 500, 113), ("int8-engine@openvino", 505, 113), ("FP32@openvino", 510, 113)]
    assert charts.label_baselines([("far", 100, 113), *close]) == [103, 103, 132, 89]


def test_a_slow_engines_latency_is_written_without_an_exponent():
    assert [summary.figure(value) for value in (1504.2, 999.7, 53.24, 0.01234)] == ["1500", "1000", "53.2", "0.0123"]
