"""Real processes on loopback, for every Python test."""

import json
import os
import socket
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
HALTGATE = Path(os.environ.get("HALTGATE_BIN", TARGET / "debug" / "haltgate"))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Only ever reached by a test that is failing.
TIMEOUT_S = 60


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, what, timeout=TIMEOUT_S):
    """Returns the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


class Plane:
    """A control plane that keeps its port and its data through a restart."""

    def __init__(self, folder, lease_s=2.0, options=()):
        self.folder = Path(folder)
        self.lease_s = lease_s
        self.options = options
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        self.process = None
        self.start()
        self.admin_token = (self.folder / "admin.token").read_text().strip()
        self.gate_token = (self.folder / "gate.token").read_text().strip()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def gate_env(self):
        return {"HALTGATE_URL": self.url, "HALTGATE_TOKEN": self.gate_token}

    def start(self):
        """Starts it, unless it is running."""
        if self.process:
            return
        lease = f"{self.lease_s * 1000:.0f}ms"
        options = ["--data", self.folder, "--listen", self.address, "--lease", lease]
        options += self.options
        self.process = subprocess.Popen([HALTGATE, "serve", *options], stdout=subprocess.PIPE)
        assert b"listening on" in self.process.stdout.readline()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def call(self, path, body=None):
        """GETs `/v1/path`, or POSTs `body` to it, as the admin."""
        headers = {"Authorization": f"Bearer {self.admin_token}"}
        headers["Content-Type"] = "application/json"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
            return json.load(response)

    def verify(self, url, *options):
        """The exit status of `haltgate verify`, and each check by its name."""
        env = os.environ | {"HALTGATE_URL": self.url, "HALTGATE_TOKEN": self.admin_token}
        command = [HALTGATE, "verify", url, "--json", *options]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=10 * TIMEOUT_S)
        return done.returncode, {it["check"]: it for it in json.loads(done.stdout)["checks"]}

    def assert_verifies(self, url, *options):
        status, checks = self.verify(url, *options)
        assert (status, len(checks)) == (0, 6), checks
        budget = checks["budget"]["detail"].split()
        assert budget[0] == budget[2], "the budget was not reached exactly"

    def grant(self, **fields):
        """A new grant, which every gate has heard of."""
        name = f"agent-{uuid.uuid4().hex[:8]}"
        created = self.call("grants", {"name": name, "owner": "tests", **fields})
        return Grant(self, created["name"], created["key"])


class Grant:
    def __init__(self, plane, name, key):
        self.plane, self.name, self.key = plane, name, key

    def act(self, action, **body):
        """Revokes, pauses, resumes and so on, and returns the complete receipt."""
        receipt = self.plane.call(f"grants/{self.name}/{action}", body)
        assert receipt["complete"]
        return receipt

    def show(self):
        return self.plane.call(f"grants/{self.name}")

    def spent(self):
        return self.show()["spent"]
