"""The page, in a real Chromium, against the real server."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from servers import FIXTURES, serve

expect.set_options(timeout=60_000)
CASES = json.loads((FIXTURES / "answers.json").read_text())
[[_, PICTURE, QUESTION]] = CASES["low"]["turns"]
PHOTO = FIXTURES / f"pictures/{PICTURE}.png"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def blank(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield page
        assert not faults


@pytest.fixture
def page(blank, url):
    """With its key, and PyTorch's case filled in."""
    blank.goto(url.removesuffix("v1"))
    blank.get_by_label("API key").fill("secret")
    blank.keyboard.press("Enter")
    expect(blank.locator("#model")).to_have_text("tiny")
    blank.get_by_label("Question").fill(QUESTION)
    blank.get_by_label("Most tokens").fill(str(len(CASES["low"]["tokens"])))
    for name, strength in CASES["low"]["pti"].items():
        blank.locator(f"#{name}").evaluate(
            f"slider => {{ slider.max = 4; slider.value = {strength} }}"
        )
    return blank


def pick(page, photo=PHOTO):
    page.get_by_label("Photo", exact=True).set_input_files(photo)
    expect(page.locator("#hint")).not_to_have_text("Drop, paste or pick a photo")


def answer(page, side):
    expect(page.locator(f"#{side} .timing")).to_contain_text("prompt tokens were cached")
    return page.locator(f"#{side} .answer").text_content()


def test_both_answers_and_a_slider_by_keyboard(page, case):
    pick(page)
    page.get_by_label("Question").press("Enter")
    unsteered = answer(page, "unsteered")
    assert answer(page, "steered") == case.text.strip() != unsteered
    assert page.locator("#steered mark").count() > 0

    slider = page.get_by_label("Image value")
    with page.expect_request("**/completions") as sent:
        slider.press("Home")
    assert sent.value.post_data_json["pti"]["image_value"] == float(slider.input_value()) < 0
    assert answer(page, "steered") != case.text.strip()
    with page.expect_request("**/completions") as sent:
        page.get_by_label("Directions").select_option("second")
    assert sent.value.post_data_json["pti"]["directions"] == "second"
    assert answer(page, "unsteered") == unsteered


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_a_photo_may_be_dropped_or_pasted(page, case, kind):
    page.evaluate(
        """([kind, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
            document.dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: data})
                : new ClipboardEvent(kind, {clipboardData: data}));
        }""",
        [kind, list(PHOTO.read_bytes())],
    )
    expect(page.locator("#preview")).to_be_visible()
    page.get_by_role("button", name="Ask").click()
    assert answer(page, "steered") == case.text.strip()


def test_the_copied_code_gives_the_same_answer(page, tmp_path):
    photo = shutil.copy(PHOTO, tmp_path / 'it\'s $a "photo".png')
    pick(page, photo)
    page.get_by_label("Question").fill('it\'s "url":"" $(false) `false` \\n\n%s é')
    page.get_by_role("button", name="Ask").click()
    shown = answer(page, "steered")

    def run(language, program):
        page.get_by_role("button", name=language).click()
        code = page.evaluate("navigator.clipboard.readText()")
        assert "secret" not in code
        environment = {**os.environ, "PTI_API_KEY": "secret"}
        return subprocess.check_output([program, "-c", code], cwd=tmp_path, env=environment)

    assert json.loads(run("curl", "sh"))["choices"][0]["message"]["content"].strip() == shown
    text, verification = run("Python", sys.executable).decode().strip().rsplit("\n", 1)
    assert text.strip() == shown
    assert "objects" in verification


def test_errors_come_in_words(blank, url):
    blank.goto(url.removesuffix("v1"))
    expect(blank.get_by_label("API key")).to_be_focused()
    blank.keyboard.type("wröng\n")
    expect(blank.locator("#notice")).to_have_text("The API key is wrong.")
    with serve("") as server:
        blank.goto(server.origin)
        expect(blank.locator("#advice")).to_contain_text("no directions")
        blank.get_by_role("button", name="Ask").click()
        expect(blank.locator("#notice")).to_have_text("Choose a photo first.")
        pick(blank, FIXTURES / "answers.json")
        blank.get_by_role("button", name="Ask").click()
        expect(blank.locator("#unsteered .error")).to_contain_text("it is not a JPEG")
    blank.get_by_role("button", name="Ask").click()
    expect(blank.locator("#unsteered .error")).to_have_text("The server cannot be reached.")


def test_text_stays_text_with_its_differences_marked_on_a_phone(page):
    def reply(route):
        word = "red" if route.request.post_data_json["pti"] else "big blue"
        chunk = {"choices": [{"delta": {"content": f"<img src=x> A {word} cup. {'w' * 200}"}}]}
        route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    page.set_viewport_size({"width": 340, "height": 700})
    page.route("**/completions", reply)
    pick(page)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answers mark")).to_have_text(["big blue", "red"])
    expect(page.locator("#steered .answer")).to_contain_text("<img src=x> A red cup.")
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_doubted_objects_are_underlined_and_each_has_its_confidence(page):
    def reply(route):
        action = route.request.post_data_json["verify"]
        objects = [
            {"text": "dog", "start": 5, "end": 8, "confidence": 0.97, "supported": True},
            {"text": "teddy bear", "start": 15, "end": 25, "confidence": 0.08, "supported": False},
        ]
        choice = {"delta": {"content": " 🐕 A dog and a teddy bear."}}
        if action == "mark":
            choice["verification"] = {"objects": objects, "removed": []}
        if action == "rewrite":
            verification = {"objects": objects[:1], "removed": ["teddy bear"]}
            choice = {"delta": {"content": " 🐕 A dog sleeps."}, "verification": verification}
        route.fulfill(body=f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n")

    page.route("**/completions", reply)
    pick(page)
    page.get_by_role("button", name="Ask").click()
    expect(page.locator("#answers u")).to_have_text(["teddy bear"])
    expect(page.locator("#answers li")).to_have_text(["dog 97%", "teddy bear 8%"])
    page.get_by_label("Check objects").select_option("rewrite")
    expect(page.locator("#answers li")).to_have_text(["dog 97%", "removed: teddy bear"])
    expect(page.locator("#answers mark")).to_have_text(["and a teddy bear", "sleeps"])


def test_text_is_dark_on_light_or_light_on_dark(page):
    def lightness(part):
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return sum(json.loads(f"[{colour[4:-1]}]")) / 3

    assert lightness("color") + 150 < lightness("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert lightness("backgroundColor") + 150 < lightness("color")
