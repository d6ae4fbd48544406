"""A real control plane's console, in headless Chromium."""

import json
import os
import subprocess
import sys
import threading
import urllib.request
import uuid

import pytest
from harness import TIMEOUT_S, Plane, until
from playwright.sync_api import expect, sync_playwright

CHROMIUM = os.environ.get("CHROMIUM", "/usr/bin/chromium")
# Chromium logs this for any request that fails, whether or not the page handles it.
FAILED_REQUEST = "Failed to load resource"
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=TIMEOUT_S * 1000)


class Console:
    """One tab. It notes every error, policy violation and request to another origin."""

    def __init__(self, page, plane):
        self.page, self.plane = page, plane
        self.main, self.dialog = page.get_by_role("main"), page.get_by_role("dialog")
        self.expects_failed_requests = False
        self._faults = []
        page.set_default_timeout(TIMEOUT_S * 1000)
        page.on("console", self._note_message)
        page.on("pageerror", lambda error: self._faults.append(error.stack))
        page.on("request", self._note_request)

    def faults(self):
        excused = self.expects_failed_requests
        return [fault for fault in self._faults if not (excused and FAILED_REQUEST in fault)]

    def offer(self, token):
        self.page.get_by_label("Token", exact=True).fill(token)
        self.page.keyboard.press("Enter")

    def sign_in(self, place="grants", role="admin"):
        """With a new token, which is named after its role, unless that is `admin`."""
        new = {"name": role, "role": role}
        token = self.plane.admin_token if role == "admin" else self.plane.call("tokens", new)["key"]
        self.go(place)
        self.offer(token)
        expect(self.connection).to_have_text("Live")

    def go(self, place):
        self.page.goto(f"{self.plane.url}/#/{place}")

    @property
    def connection(self):
        return self.page.get_by_role("banner").get_by_role("status")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def row(self, name):
        """The row with a link of that name."""
        link = self.page.get_by_role("link", name=name, exact=True)
        return self.main.get_by_role("row").filter(has=link)

    def confirm(self, verb, reason=""):
        self.dialog.get_by_label("Reason").fill(reason)
        self.dialog.get_by_role("button", name=verb, exact=True).click()

    def dismiss(self, outcome):
        """Closes the dialog, once it reports that outcome."""
        expect(self.dialog.get_by_role("status")).to_contain_text(outcome)
        self.dialog.get_by_role("button", name="Close").click()
        expect(self.dialog).to_have_count(0)

    def stop_the_clock(self):
        self.page.clock.pause_at(self.page.evaluate("Date.now()") / 1000 + 2)

    def _note_message(self, message):
        if message.type == "error":
            self._faults.append(f"{message.text} ({message.location['url']})")

    def _note_request(self, request):
        if not request.url.startswith(f"{self.plane.url}/"):
            self._faults.append(f"a request to {request.url}")


class Stream(threading.Thread):
    """An engine's loop over one request, which ends at a final Deny."""

    def __init__(self, permit):
        super().__init__()
        self.permit, self.tokens, self.verdict = permit, 0, None
        self.ending = threading.Event()

    def run(self):
        with self.permit:
            while not self.ending.wait(0.01):
                self.verdict = self.permit.spend(1)
                self.tokens += bool(self.verdict)
                if self.verdict.final:
                    return

    def until_refused_as(self, reason):
        until(lambda: self.verdict.reason == reason, f"the stream to be {reason}")

    def until_it_flows(self):
        before = self.tokens
        until(lambda: self.tokens > before, "a token")


@pytest.fixture(scope="session")
def window():
    """One for all tests, since it is slow to open. Its tabs share no state."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        context = browser.new_context(viewport={"width": 1280, "height": 800})
        # It would close with its last tab.
        context.new_page()
        yield context


@pytest.fixture
def lease_s():
    """Long enough that a busy machine fences no gate."""
    return 10


@pytest.fixture
def plane(tmp_path, lease_s):
    with Plane(tmp_path / "data", lease_s=lease_s) as plane:
        yield plane


@pytest.fixture
def console(window, plane):
    with window.new_page() as page:
        console = Console(page, plane)
        yield console
        assert console.faults() == []


@pytest.fixture
def phone(window, plane):
    with window.browser.new_context(**PHONE) as context:
        console = Console(context.new_page(), plane)
        yield console
        assert console.faults() == []


@pytest.fixture
def engine(plane):
    """A process that holds a gate, and can be frozen."""
    script = (
        "import haltgate; g = haltgate.Gate.connect(timeout=30, name='gpu-1'); print(); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = os.environ | plane.gate_env
    with subprocess.Popen([sys.executable, "-uc", script], env=environment, **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


@pytest.fixture
def start_stream(gate):
    streams = []

    def start(grant):
        stream = Stream(gate.admit(grant.key, model="small"))
        streams.append(stream)
        stream.start()
        stream.until_it_flows()
        return stream

    yield start
    for stream in streams:
        stream.ending.set()
        stream.join()


@pytest.fixture
def ask(plane):
    """Asks for approval as a grant's agent, and returns the request's id."""

    def ask(grant, tool, **action):
        action = {"tool": tool, "call_id": uuid.uuid4().hex, "arguments": {}, **action}
        body, headers = json.dumps({"action": action}), {"Authorization": f"Bearer {grant.key}"}
        request = urllib.request.Request(f"{plane.url}/v1/approvals", body.encode(), headers)
        with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
            return json.load(response)["id"]

    return ask
