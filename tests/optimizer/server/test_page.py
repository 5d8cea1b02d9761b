"""The page at `/`, in a real browser."""

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import detector, raw, speech
from tests.support.generative import greedy
from tests.support.graphs import Net
from tests.support.programs import tool
from tests.support.server import publish, serve

pytestmark = pytest.mark.xdist_group("generation")
HOSTILE = "<img src=x onerror=alert(1)>"
PIXEL = "([x, y]) => [...document.querySelector('canvas').getContext('2d').getImageData(x, y, 1, 1).data].slice(0, 3)"
DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped"));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture
def page():
    with sync_playwright() as driver:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = driver.chromium.launch(executable_path=tool("chromium"), args=flags)
        page, problems = browser.new_page(), []
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        yield page
        browser.close()
    assert not problems


def test_each_kind_of_item_is_tried_and_its_result_drawn(project, saved, run, page):
    run("llama")
    moods = raw.use_moods(project)
    folders = [
        project.out,
        publish(project, "moods", data=moods, task={"name": "classification", "labels": ["sad", HOSTILE]}),
    ]
    speech.write_clips(project)
    onnx.save(speech.listener(), project.folder / "model.onnx")
    folders.append(publish(project, "speech", **speech.RECIPE))
    detector.write_images(project)
    net = Net()
    for name, model, data in (
        ("boxes", detector.detector(), detector.IMAGES),
        (
            "masks",
            net.model(y=net.op("Mul", net.input("x", ["batch", 3, 16, 16]), 9.0)),
            {"images": "images", "scale": 1 / 255},
        ),
    ):
        onnx.save(model, project.folder / "model.onnx")
        folders.append(
            publish(
                project, name, data={"validation": data}, task={"boxes": "detection", "masks": "segmentation"}[name]
            )
        )
    picture, result = project.folder / "images/3.png", page.locator("#result")
    with serve(project, *folders, "--api-key-file", project.file("key", "sesame")) as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")

        page.get_by_label("Message").fill("w1 w2")
        page.get_by_role("button", name="Run").click()
        expect(result).to_contain_text(greedy(saved, "llama", [[{"role": "user", "content": "w1 w2"}]], 8)[0])

        page.get_by_label("Model").select_option("moods")
        page.get_by_label("Text").fill("a good film")
        page.get_by_role("button", name="Run").click()
        expect(result.locator(".score").first).to_contain_text(HOSTILE)
        expect(page.locator("#status")).to_contain_text("release sha256:")

        page.get_by_label("Model").select_option("speech")
        page.locator("#file").set_input_files(speech.write_clip(project.folder / "new.wav", "BB AC"))
        expect(result).to_have_text("BB AC")

        page.get_by_label("Model").select_option("boxes")
        page.evaluate(DROP, list(b"no picture"))
        expect(page.get_by_role("alert")).to_contain_text("it is no image")
        page.evaluate(DROP, list(picture.read_bytes()))
        expect(result.locator(".score")).to_have_count(4)
        (found,) = server.call("/predict/boxes", picture.read_bytes(), authorization="Bearer sesame").json["results"]
        left, _, right, bottom = map(round, found[0]["box"])
        place = (left + right) // 2, bottom - 1
        assert tuple(page.evaluate(PIXEL, place)) != detector.Image.open(picture).getpixel(place)

        page.get_by_label("Model").select_option("masks")
        page.locator("#file").set_input_files(picture)
        expect(result.locator("canvas")).to_be_visible()
        assert tuple(page.evaluate(PIXEL, place)) != detector.Image.open(picture).getpixel(place)
