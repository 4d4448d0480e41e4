"""The page, in real browsers, against the real server."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from servers import (
    FIXTURES,
    find_program,
    free_port,
    is_listening,
    nginx_arguments,
    running,
    serve,
    wait_until,
)

expect.set_options(timeout=60_000)
CASES = json.loads((FIXTURES / "answers.json").read_text())
[[_, PICTURE, QUESTION]] = CASES["low"]["turns"]
PHOTO = FIXTURES / f"pictures/{PICTURE}.png"
OTHER_PHOTO = next(path for path in sorted(PHOTO.parent.glob("*.png")) if path != PHOTO)


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    with sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
        else:
            # This channel drives an ordinary Firefox, where the default needs Playwright's own.
            program = shutil.which("firefox-esr") or shutil.which("firefox")
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program)


@pytest.fixture
def blank(browser):
    with browser.new_context() as context:
        page = context.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield page
        assert not faults


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A server whose preset `case` has the strengths of PyTorch's case."""
    config = tmp_path_factory.mktemp("page") / "pti.toml"
    strengths = "".join(f"{name} = {value}\n" for name, value in CASES["low"]["pti"].items())
    config.write_text(f"[presets.case]\n{strengths}[presets.unshifted]\npti = false\n")
    with serve(f"--directions directions --api-key secret --config {config}") as server:
        yield server.origin


@pytest.fixture
def page(blank, origin):
    """With its key, and PyTorch's case filled in."""
    blank.goto(origin)
    give_key(blank, "secret")
    expect(blank.locator("#model")).to_have_text("tiny")
    blank.get_by_label("Question").fill(QUESTION)
    blank.get_by_label("Detail").select_option("low")
    limit_tokens(blank, len(CASES["low"]["tokens"]))
    blank.get_by_label("Directions or preset").select_option("case")
    return blank


def slider_of(page, name):
    return page.get_by_role("slider", name=name)


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def type_number(field, number):
    """In Firefox, Playwright's `fill` leaves such a field empty."""
    field.press("ControlOrMeta+a")
    field.press_sequentially(str(number))


def limit_tokens(page, tokens):
    type_number(page.get_by_label("Most tokens"), tokens)


def pick(page, photo=PHOTO):
    page.get_by_label("Photo", exact=True).set_input_files(photo)
    expect(page.locator("#hint")).to_have_text(photo.name)


def hand_over(page, kind, name, media_type, content):
    """No browser lets a test drop or paste a real file, so these two events are made."""
    page.evaluate(
        """([kind, name, type, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name, {type}));
            document.dispatchEvent(Object.assign(new Event(kind), {dataTransfer: data, clipboardData: data}));
        }""",
        [kind, name, media_type, list(content)],
    )


def press(page, button):
    page.get_by_role("button", name=button).click()


def answer(page, side):
    expect(page.locator(f"#{side} .stale")).to_be_hidden()
    expect(page.locator(f"#{side} .timing")).to_contain_text("prompt tokens were cached")
    return page.locator(f"#{side} .answer").text_content()


def copied_answer(page, language, folder):
    press(page, language)
    expect(page.locator("#snippet")).to_contain_text("curl" if language == "curl" else "OpenAI")
    code = page.locator("#snippet").text_content()
    assert "secret" not in code
    program = "sh" if language == "curl" else sys.executable
    environment = {**os.environ, "PTI_API_KEY": "secret"}
    printed = subprocess.check_output([program], input=code.encode(), cwd=folder, env=environment)
    if language == "curl":
        return json.loads(printed)["choices"][0]["message"]["content"].strip()
    return printed.decode().strip()


def reply_with(page, choice_for, ending="data: [DONE]\n\n"):
    """Stands in for a model that writes words."""
    # Firefox does not show a test the body of a request, so two of its fields are copied to a header.
    page.evaluate(
        """() => {
            const send = fetch;
            window.fetch = (url, options) => {
                const {pti, verify} = JSON.parse(options.body ?? "{}");
                options.headers.set("X-Asked", JSON.stringify({pti: pti ?? true, verify}));
                return send(url, options);
            };
        }"""
    )

    def reply(route):
        chunk = {"choices": [choice_for(json.loads(route.request.headers["x-asked"]))]}
        route.fulfill(body=f"data: {json.dumps(chunk)}\n\n{ending}")

    page.route("**/completions", reply)


def test_both_answers_and_a_slider_by_keyboard(page, case):
    pick(page)
    page.get_by_label("Question").press("Enter")
    plain = answer(page, "plain")
    assert answer(page, "treated") == case.text.strip() != plain
    expect(page.locator("#plain .applied")).to_have_text("Not steered.")
    expect(page.locator("#treated .applied")).to_contain_text("Steered by first: ")
    assert page.locator("#treated mark").count() > 0

    slider = slider_of(page, "Image value")
    slider.press("Home")
    expect(page.locator("#treated .applied")).to_contain_text(f"image value {slider.input_value()}")
    assert answer(page, "treated") != case.text.strip()
    page.get_by_label("Directions or preset").select_option("second")
    slider_of(page, "Image value").press("End")
    expect(page.locator("#treated .applied")).to_contain_text("Steered by second: ")
    page.get_by_label("Directions or preset").select_option("unshifted")
    expect(page.locator("#treated .applied")).to_have_text("Preset unshifted. Not steered.")
    assert answer(page, "treated") == answer(page, "plain") == plain


def test_a_slider_follows_the_mouse_from_zero_and_across_it(page):
    page.get_by_label("Directions or preset").select_option("unshifted")
    expect(page.locator("#advice")).to_have_text("At zero, nothing is steered.")
    slider = slider_of(page, "Image value")
    slider.scroll_into_view_if_needed()
    box = slider.bounding_box()

    def move_to(share):
        page.mouse.move(box["x"] + share * box["width"], box["y"] + box["height"] / 2, steps=40)

    move_to(0.5)
    page.mouse.down()
    for share, strength in [(0.75, 0.5), (0.5, 0), (0.25, -0.5)]:
        move_to(share)
        assert float(slider.input_value()) == pytest.approx(strength, abs=0.1)
    page.mouse.up()


def test_a_strength_can_be_typed_and_reset(page, case):
    pick(page)
    press(page, "Ask")
    type_number(page.get_by_role("spinbutton", name="Image value"), 0.37)
    expect(page.locator("#treated .applied")).to_contain_text("image value 0.37")
    press(page, "Reset")
    expect(page.locator("#treated .applied")).not_to_contain_text("0.37")
    assert answer(page, "treated") == case.text.strip()


def test_it_opens_with_a_request_that_has_no_settings(blank, origin):
    blank.goto(origin)
    give_key(blank, "secret")
    expect(blank.locator("#model")).to_have_text("tiny")
    pick(blank)
    press(blank, "curl")
    expect(blank.locator("#copied")).to_contain_text("PTI_API_KEY")
    code = blank.locator("#snippet").text_content()
    assert '"model":"tiny"' in code and '"detail":"auto"' in code
    assert not any(word in code for word in ["max_tokens", "temperature", '"pti"'])


def test_fields_come_beside_the_picture_and_the_doubtful_first(page, tmp_path):
    properties = {name: {"type": "boolean"} for name in ["has_dog", "has_cup", "has_bus"]}
    schema = {"properties": properties, "required": list(properties), "additionalProperties": False}
    pick(page, shutil.copy(PHOTO, tmp_path / "photo.png"))
    limit_tokens(page, 99)
    page.get_by_text("Ask for fields").click()
    page.get_by_label("JSON schema").fill(json.dumps(schema | {"type": "object"}))
    page.get_by_label("Check the answer").select_option("mark")
    press(page, "Ask")
    shown = answer(page, "treated")
    expect(page.locator("#fields img")).to_be_visible()
    rows = [row.split("\t") for row in page.locator("#fields tbody tr").all_inner_texts()]
    assert {name: json.loads(value) for name, value, _ in rows} == json.loads(shown)
    assert copied_answer(page, "Python", tmp_path).startswith(shown)


def test_colours_premises_fields_and_the_status_are_shown(page):
    def claim(start, end, confidence, **name):
        verdict = {"confidence": confidence, "supported": confidence > 0.8}
        return {"start": start, "end": end, **verdict, **name}

    verification = {
        "status": "doubted",
        "objects": [claim(6, 9, 0.9, text="car")],
        "details": [claim(2, 9, 0.2, text="red car")],
        "premises": [claim(0, 0, 0.1, text="dog")],
        "fields": [claim(0, 1, 0.9, path="/sure"), claim(10, 12, 0.3, path="/unsure")],
    }
    reply_with(page, lambda _: {"delta": {"content": "A red car 12"}, "verification": verification})
    pick(page)
    press(page, "Ask")
    expect(page.locator("#treated u")).to_have_text(["red car", "12"])
    claims = ["car 90%", "red car 20%", "in the question: dog 10%"]
    expect(page.locator("#treated li")).to_have_text(claims)
    expect(page.locator("#treated .status")).to_contain_text("Doubted")
    expect(page.locator("#fields td")).to_have_text(["unsure", "12", "30%", "sure", "A", "90%"])


def test_a_pdf_is_shown_beside_its_fields(page, tmp_path):
    Image.open(PHOTO).save(tmp_path / "bill.pdf")
    field = {"start": 0, "end": 2, "confidence": 0.9, "supported": True, "path": "/total"}
    verification = {"objects": [], "details": [], "premises": [], "fields": [field]}
    reply_with(page, lambda _: {"delta": {"content": "12"}, "verification": verification})
    hand_over(page, "drop", "bill.pdf", "application/pdf", (tmp_path / "bill.pdf").read_bytes())
    expect(page.locator("#hint")).to_have_text("bill.pdf")
    press(page, "Ask")
    expect(page.locator("#fields td")).to_have_text(["total", "12", "90%"])
    has_viewer = page.evaluate("navigator.pdfViewerEnabled")
    expect(page.locator("#fields iframe")).to_be_visible(visible=has_viewer)


def test_a_bad_schema_is_brought_into_sight(page):
    page.get_by_text("Ask for fields").click()
    page.get_by_label("JSON schema").fill("{")
    page.get_by_text("Ask for fields").click()
    press(page, "Ask")
    expect(page.get_by_label("JSON schema")).to_be_visible()


def test_a_pdf_is_sent_and_a_damaged_one_is_named(page):
    hand_over(page, "drop", "bill.pdf", "application/pdf", b"%PDF-1.7\n")
    expect(page.locator("#hint")).to_have_text("bill.pdf")
    press(page, "Ask")
    expect(page.locator("#plain .error")).to_contain_text("bill.pdf: the PDF is damaged")


def test_the_answers_and_the_code_are_of_one_request_or_say_that_they_are_not(page):
    pick(page)
    press(page, "Ask")
    before = answer(page, "plain")
    page.get_by_label("Question").fill("Another question")
    for side in ["plain", "treated"]:
        expect(page.locator(f"#{side} .stale")).to_be_visible()
    slider_of(page, "Image value").press("ArrowLeft")
    assert answer(page, "plain") != before
    assert answer(page, "treated") == copied_answer(page, "curl", PHOTO.parent)


@pytest.mark.parametrize("kind", ["drop", "paste"])
def test_a_photo_that_is_dropped_or_pasted_is_in_the_code(page, case, kind, tmp_path):
    hand_over(page, kind, "image.png", "image/png", PHOTO.read_bytes())
    expect(page.locator("#preview")).to_be_visible()
    press(page, "Ask")
    assert answer(page, "treated") == case.text.strip()
    for language in ["curl", "Python"]:
        assert copied_answer(page, language, tmp_path) == case.text.strip()


def test_a_photo_may_be_picked_again_and_other_files_are_refused_at_once(page):
    pick(page)
    hand_over(page, "drop", "other.png", "image/png", OTHER_PHOTO.read_bytes())
    expect(page.locator("#hint")).to_have_text("other.png")
    # A browser reports no change if the field still has the same file.
    assert page.get_by_label("Photo", exact=True).input_value() == ""
    pick(page)
    hand_over(page, "drop", "notes.txt", "text/plain", b"milk")
    expect(page.locator("#photo-notice")).to_have_text("notes.txt is not a picture.")
    expect(page.locator("#hint")).to_have_text(PHOTO.name)


def test_the_copied_code_quotes_what_the_user_wrote(page, tmp_path):
    pick(page, shutil.copy(PHOTO, tmp_path / 'it\'s $a "photo".png'))
    page.get_by_label("Question").fill('it\'s "url":"" $(false) `false` \\n\n%s é')
    page.get_by_label("Check the answer").select_option("mark")
    press(page, "Ask")
    shown = answer(page, "treated")
    assert copied_answer(page, "curl", tmp_path) == shown
    text, verification = copied_answer(page, "Python", tmp_path).rsplit("\n", 1)
    assert text.strip() == shown
    assert "objects" in verification


def test_what_was_asked_too_early_is_kept(blank, origin):
    blank.goto(origin)
    expect(blank.get_by_label("API key")).to_be_focused()
    give_key(blank, "wröng")
    expect(blank.locator("#notice")).to_have_text("The API key is wrong.")
    pick(blank)
    limit_tokens(blank, 5)
    expect(slider_of(blank, "Text key")).to_be_disabled()
    expect(blank.get_by_role("spinbutton", name="Text key")).to_have_value("")
    press(blank, "Ask")
    expect(blank.locator("#plain .timing")).to_have_text("Waiting for the server…")
    give_key(blank, "secret")
    answer(blank, "treated")
    expect(blank.locator("#treated .applied")).to_contain_text("Steered by first")
    expect(blank.get_by_role("alert").filter(has_text="key")).to_have_count(0)


def test_errors_come_in_words(blank):
    with serve("") as server:
        blank.goto(server.origin)
        expect(blank.locator("#advice")).to_contain_text("no directions")
        press(blank, "Ask")
        expect(blank.locator("#photo-notice")).to_have_text("Choose a photo first.")
        pick(blank)
        limit_tokens(blank, 999999)
        press(blank, "Ask")
        expect(blank.locator("#plain .error")).to_contain_text("The server says: ")
    press(blank, "Ask")
    expect(blank.locator("#plain .error")).to_have_text("The server cannot be reached.")


def test_answers_that_were_cut_off_are_not_compared_and_are_asked_again(page):
    reply_with(page, lambda asked: {"delta": {"content": "red" if asked["pti"] else "blue"}}, "")
    pick(page)
    press(page, "Ask")
    expect(page.locator("#answers .error")).to_contain_text(["broke", "broke"])
    expect(page.locator("#answers mark")).to_have_count(0)
    page.unroute("**/completions")
    slider_of(page, "Image value").press("ArrowLeft")
    assert answer(page, "plain") != answer(page, "treated")
    expect(page.locator("#answers .error")).to_have_text(["", ""])


def test_what_is_asked_while_the_server_restarts_is_answered_after_it(page):
    loading = json.dumps({"error": {"message": "the model is loading"}})
    page.route("**/v1/**", lambda route: route.fulfill(status=503, body=loading))
    pick(page)
    press(page, "Ask")
    expect(page.locator("#answers .error")).to_contain_text(["loading", "loading"])
    page.unroute("**/v1/**")
    assert answer(page, "plain") != answer(page, "treated")
    expect(page.locator("#answers .error")).to_have_text(["", ""])


def test_a_slow_answer_can_be_stopped(page):
    held = []
    page.route("**/completions", lambda route: held.append(route))
    pick(page)
    press(page, "Ask")
    press(page, "Stop")
    expect(page.locator("#answers .timing")).to_have_text(["Stopped.", "Stopped."])
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_on_a_phone_the_answers_come_into_view_and_text_stays_text(page):
    def choice(request):
        word = "red" if request["pti"] else "big blue"
        return {"delta": {"content": f"<img src=x> A {word} cup. {'w' * 200}"}}

    page.set_viewport_size({"width": 340, "height": 700})
    reply_with(page, choice)
    pick(page)
    press(page, "Ask")
    expect(page.locator("#answers mark")).to_have_text(["big blue", "red"])
    expect(page.locator("#plain .answer")).to_be_in_viewport()
    expect(page.locator("#treated .answer")).to_contain_text("<img src=x> A red cup.")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_doubted_objects_are_underlined_and_each_has_its_confidence(page):
    dog = {"text": "dog", "start": 5, "end": 8, "confidence": 0.97, "supported": True}
    bear = {"text": "teddy bear", "start": 15, "end": 25, "confidence": 0.08, "supported": False}
    plain = {"delta": {"content": " 🐕 A dog and a teddy bear."}}
    choices = {
        False: plain,
        "mark": {**plain, "verification": {"objects": [dog, bear], "removed": []}},
        "rewrite": {
            "delta": {"content": " 🐕 A dog sleeps."},
            "verification": {"objects": [dog], "removed": ["teddy bear"]},
        },
    }
    reply_with(page, lambda request: choices[request["verify"]])
    pick(page)
    page.get_by_label("Check the answer").select_option("mark")
    press(page, "Ask")
    expect(page.locator("#answers u")).to_have_text(["teddy bear"])
    expect(page.locator("#answers li")).to_have_text(["dog 97%", "teddy bear 8%"])
    page.get_by_label("Check the answer").select_option("rewrite")
    expect(page.locator("#answers li")).to_have_text(["dog 97%", "removed: teddy bear"])
    expect(page.locator("#answers mark")).to_have_text(["and a teddy bear", "sleeps"])


def test_it_works_under_a_gateways_prefix(blank, origin, tmp_path):
    nginx = find_program("nginx")
    port = free_port()
    server = f"listen 127.0.0.1:{port}; location /vision/ {{ proxy_pass {origin}/; }}"
    config = f"events {{}} http {{ server {{ {server} }} }}"
    with running([nginx, *nginx_arguments(tmp_path, config)]):
        wait_until(lambda: is_listening(port))
        blank.goto(f"http://127.0.0.1:{port}/vision/")
        give_key(blank, "secret")
        pick(blank)
        limit_tokens(blank, 5)
        press(blank, "Ask")
        assert answer(blank, "treated") == copied_answer(blank, "curl", PHOTO.parent)


def test_text_is_dark_on_light_or_light_on_dark(page, browser):
    if browser.browser_type.name == "firefox":
        pytest.skip("Firefox lets no test choose its colour scheme")

    def lightness(part):
        colour = page.evaluate(f"getComputedStyle(document.body).{part}")
        return sum(json.loads(f"[{colour[4:-1]}]")) / 3

    assert lightness("color") + 150 < lightness("backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert lightness("backgroundColor") + 150 < lightness("color")
