"""nginx and LiteLLM, each with its shipped config, in front of two servers."""

import base64
import io
import json
import os
import random
import socket
import socketserver
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from PIL import Image

from servers import (
    ROOT,
    find_program,
    free_port,
    is_listening,
    nginx_arguments,
    running,
    serve,
    wait_until,
)


def rewritten(name, changes):
    text = (ROOT / "config" / name).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def nginx(folder, origins, port):
    line = "server pti:8000 fail_timeout=2s;"
    lines = (line.replace("pti:8000", origin.removeprefix("http://")) for origin in origins)
    changes = {line: "".join(lines), "listen 8080": f"listen 127.0.0.1:{port}"}
    return nginx_arguments(folder, rewritten("nginx.conf", changes))


def litellm(folder, origins, port):
    changes = {f"http://pti-{number}:8000": origin for number, origin in enumerate(origins, 1)}
    config = folder / "litellm.yaml"
    config.write_text(rewritten("litellm.yaml", changes))
    return ["--host", "127.0.0.1", "--port", str(port), "--config", config]


@pytest.fixture(scope="module", params=[nginx, litellm])
def gateway(request, tmp_path_factory):
    program = find_program(request.param.__name__)
    flags = "--directions directions --api-key sk-secret --served-model-name vision"
    keys = {"PTI_API_KEY": "sk-secret", "LITELLM_MASTER_KEY": "sk-secret"}
    environment = {**os.environ, **keys, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    with serve(flags) as first, serve(flags) as second:
        port, folder = free_port(), tmp_path_factory.mktemp("gateway")
        arguments = request.param(folder, [first.origin, second.origin], port)
        with running([program, *arguments], env=environment):
            wait_until(lambda: is_listening(port))
            url = f"http://127.0.0.1:{port}/v1"
            client = openai.OpenAI(base_url=url, api_key="sk-secret", max_retries=0)
            yield client, [first, second]


def ask(client, case, **fields):
    greedy = {"messages": case.messages, "temperature": 0, "max_tokens": case.tokens}
    return client.chat.completions.create(model="vision", extra_body=case.extra, **greedy | fields)


def streamed(client, case):
    chunks = ask(client, case, stream=True)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_pti_passes_through(gateway, case):
    client, _ = gateway
    assert ask(client, case).choices[0].message.content == case.text
    assert streamed(client, case) == case.text


def test_a_12_megabyte_photo(gateway, case):
    photo, noise = io.BytesIO(), random.Random(0).randbytes(3 * 2100 * 2000)
    Image.frombytes("RGB", (2100, 2000), noise).save(photo, "PNG", compress_level=0)
    url = f"data:image/png;base64,{base64.b64encode(photo.getvalue()).decode()}"
    messages = json.loads(json.dumps(case.messages).replace(case.image["url"], url))
    assert photo.tell() > 12e6
    assert ask(gateway[0], case, messages=messages).usage.completion_tokens == case.tokens


def test_tokens_arrive_as_they_are_made_and_a_departure_reaches_the_server(gateway, case):
    client, servers = gateway
    with ask(client, case, stream=True, n=128, max_tokens=900) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        assert sum(server.metric("vllm:num_requests_running") for server in servers) == 1
    wait_until(lambda: any("finished=false" in line for server in servers for line in server.log))


def test_stopping_a_replica_loses_no_request(gateway, case):
    client, [leaving, staying] = gateway
    done = threading.Event()

    def keep_asking(streams):
        while not done.is_set():
            text = (
                streamed(client, case) if streams else ask(client, case).choices[0].message.content
            )
            assert text == case.text

    def wait_for_answers(server):
        goal = len(server.log) + 20
        wait_until(lambda: len(server.log) > goal or any(user.done() for user in users))

    with ThreadPoolExecutor(8) as pool:
        users = [pool.submit(keep_asking, index % 2) for index in range(8)]
        try:
            wait_for_answers(leaving)
            leaving.process.terminate()
            assert leaving.process.wait() == 0
            wait_for_answers(staying)
        finally:
            done.set()
    for user in users:
        user.result()


class OneName(socketserver.BaseRequestHandler):
    """A DNS server that gives its `address` for any name."""

    def handle(self):
        query, channel = self.request
        question = query[12 : query.index(0, 12) + 5]
        is_ipv4 = question.endswith(b"\0\1\0\1")
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(self.server.address)
        header = query[:2] + struct.pack(">5H", 0x8180, 1, is_ipv4, 0, 0)
        channel.sendto(header + question + record * is_ipv4, self.client_address)


def test_composes_nginx_follows_a_server_to_its_new_address(tmp_path):
    program, port, inner_port = find_program("nginx"), free_port(), free_port()
    assert "sed 's/pti:8000/& resolve/'" in (ROOT / "docker-compose.yml").read_text()

    def is_healthy():
        return is_listening(port) and httpx.get(f"http://127.0.0.1:{port}/health").is_success

    with socketserver.UDPServer(("127.0.0.1", 0), OneName) as dns:
        dns.address = "127.0.0.1"
        threading.Thread(target=dns.serve_forever, daemon=True).start()
        changes = {
            "pti:8000": f"pti:{inner_port} resolve",
            "127.0.0.11": f"127.0.0.1:{dns.server_address[1]}",
            "listen 8080": f"listen 127.0.0.1:{port}",
        }
        with running([program, *nginx_arguments(tmp_path, rewritten("nginx.conf", changes))]):
            for address in ["127.0.0.1", "127.0.0.2"]:
                dns.address = address
                with serve(f"--host {address}", port=inner_port):
                    wait_until(is_healthy)
        dns.shutdown()
