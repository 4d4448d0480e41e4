"""Starts the release binary, and the programs that stand in front of it."""

import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Server:
    def __init__(self, process):
        self.process = process
        ready = next(line for line in process.stderr if "listening on " in line)
        self.origin = ready.split("listening on ")[1].strip()
        self.log = []
        self.keeper = threading.Thread(target=self.keep_log, daemon=True)
        self.keeper.start()

    def keep_log(self):
        for line in self.process.stderr:
            self.log.append(line)

    def metric(self, name):
        lines = urllib.request.urlopen(f"{self.origin}/metrics").read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextmanager
def serve(flags="--directions directions --api-key secret", model="tiny", port=0):
    command = [
        ROOT / "target/release/pti",
        *f"serve --model {model} --dtype f32 --port {port} {flags}".split(),
    ]
    with running(command, cwd=FIXTURES, stderr=subprocess.PIPE, text=True) as process:
        server = Server(process)
        yield server
        # The log has to be read to its end before the pipe is closed.
        process.terminate()
        server.keeper.join()


def find_program(name):
    """Skips the test if the program is not installed, but in CI fails it."""
    ours = [f"{ROOT}/target/{folder}" for folder in ["nginx/bin", "nginx/sbin", "litellm/bin"]]
    path = ":".join([*ours, os.environ["PATH"], "/usr/sbin"])
    if program := shutil.which(name, path=path):
        return program
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def nginx_arguments(folder, config):
    """Runs the text `config` in the foreground, with all of nginx's files in `folder`."""
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    assert "http {" in config
    file = folder / "nginx.conf"
    file.write_text(config.replace("http {", f"http {{ access_log off; {paths}"))
    # As root, its workers would become nobody, who cannot enter the folder.
    options = f"daemon off; pid {folder}/pid;" + ("user root;" if os.geteuid() == 0 else "")
    return ["-e", "stderr", "-g", options, "-c", file]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(holds):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.02)
