"""The sides that are servers: ours and llama.cpp's, both timed by a streaming client."""

import base64
import contextlib
import itertools
import json
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from work import CLIENTS, MODEL, QUESTION, SHORT_PROMPTS, TOKENS, Figures, Photos, Side, Work

OURS = "pti-server"
LLAMA = "llama.cpp"
NO_DRAFTS = "no drafts"
START_SECONDS = 600
Part = dict[str, Any]


def text(words: str) -> Part:
    return {"type": "text", "text": words}


def picture(photo: Path, detail: str) -> Part:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo.read_bytes()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


class Server:
    def __init__(self, url: str, endless: dict[str, Any]) -> None:
        """`endless` has the fields that keep an answer from ending before its limit."""
        self.url = url
        self.endless = endless

    def stream(self, content: list[Part], tokens: int) -> Iterator[float]:
        """The seconds from the request to each token."""
        messages = [{"role": "user", "content": content}]
        fields = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
        request = urllib.request.Request(
            f"{self.url}/v1/chat/completions",
            data=json.dumps(fields | self.endless).encode(),
            headers={"Content-Type": "application/json"},
        )
        sent = time.perf_counter()
        with urllib.request.urlopen(request) as events:
            for event in events:
                if not event.startswith(b"data: {"):
                    continue
                choices = json.loads(event.removeprefix(b"data: "))["choices"]
                if choices and choices[0]["delta"].get("content"):
                    yield time.perf_counter() - sent

    def describe(self, photo: Path, detail: str, tokens: int) -> list[float]:
        return list(self.stream([picture(photo, detail), text(QUESTION)], tokens))

    def one_stream(self, photos: Photos) -> Figures:
        times = self.describe(next(photos), "high", TOKENS)
        return {Work.FIRST_TOKEN: times[0], Work.DECODE: (TOKENS - 1) / (times[-1] - times[0])}

    def short_streams(self, photos: Photos) -> Figures:
        chosen = itertools.islice(photos, SHORT_PROMPTS)
        runs = [self.describe(photo, "low", TOKENS) for photo in chosen]
        seconds = sum(times[-1] - times[0] for times in runs)
        return {Work.SHORT_DECODE: SHORT_PROMPTS * (TOKENS - 1) / seconds}

    def describe_all(self, photos: Iterable[Path]) -> None:
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda photo: self.describe(photo, "low", TOKENS), photos))

    def tile(self, photos: Photos) -> Figures:
        photo = picture(next(photos), "low")
        # Another opening misses the prefix cache, so the second request skips only the tower.
        new, known = (max(self.stream([text(word), photo], 1)) for word in ["First", "Second"])
        return {Work.TILE: new - known}

    def many_streams(self, photos: Photos) -> Figures:
        start = time.perf_counter()
        self.describe_all(itertools.islice(photos, CLIENTS))
        return {Work.TOTAL: CLIENTS * TOKENS / (time.perf_counter() - start)}

    def pause(self, photos: Photos) -> Figures:
        stream = self.stream([picture(next(photos), "low"), text(QUESTION)], 16 * TOKENS)
        times = [next(stream)]
        newcomer = threading.Thread(target=self.describe, args=(next(photos), "auto", 1))
        newcomer.start()
        while newcomer.is_alive():
            times.append(next(stream))
        return {Work.PAUSE: max(later - sooner for sooner, later in itertools.pairwise(times))}


def is_healthy(url: str) -> bool:
    try:
        urllib.request.urlopen(f"{url}/health").close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    """Runs the command on a free port, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*command, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"This did not start: {' '.join(command)}")
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


@contextlib.contextmanager
def ours(command: list[str], dtype: str, earlier: list[Path] | None) -> Iterator[Side]:
    """It first describes the `earlier` photos, to draft from. With None, it makes no drafts."""
    speculate = "off" if earlier is None else "on"
    flags = f"--model {MODEL} --device cpu --dtype {dtype} --speculate {speculate}"
    with serving([*command, *flags.split()]) as url:
        # 49279 is the token that ends an answer. Ruled out, it leaves no silent tokens to time.
        server = Server(url, {"ignore_eos": True, "logit_bias": {"49279": -100}})
        list(server.stream([text(QUESTION)], 8))
        server.describe_all(earlier or [])
        trials = {
            Work.FIRST_TOKEN: server.one_stream,
            Work.SHORT_DECODE: server.short_streams,
            Work.TOTAL: server.many_streams,
        }
        if earlier is None:
            yield Side(OURS, f"{dtype}, {NO_DRAFTS}", dict(trials))
        else:
            yield Side(OURS, dtype, {**trials, Work.TILE: server.tile, Work.PAUSE: server.pause})


@contextlib.contextmanager
def llama(binary: Path, files: Path, dtype: str, threads: int) -> Iterator[Side]:
    found = [file for file in files.glob("*.gguf") if dtype in file.name.lower()]
    towers = [file for file in found if file.name.startswith("mmproj")]
    decoders = [file for file in found if file not in towers]
    if len(towers) != 1 or len(decoders) != 1:
        raise SystemExit(f"{files} needs one model and one mmproj file in {dtype}")
    model = ["--model", str(decoders[0]), "--mmproj", str(towers[0])]
    with serving([str(binary), *model, "--threads", str(threads), "--ctx-size", "4096"]) as url:
        server = Server(url, {"ignore_eos": True})
        list(server.stream([text(QUESTION)], 8))
        # It has no `detail`: its mmproj file says how many tiles a photo makes.
        if dtype == "q4_0":
            yield Side(LLAMA, dtype, {Work.SHORT_DECODE: server.short_streams})
        else:
            yield Side(LLAMA, dtype, {Work.FIRST_TOKEN: server.one_stream})
