"""The real Claude Code and Codex behind the hook, on a command with a real side effect."""

import shutil
import socket

import pytest
from harness import HALTGATE

PAY = "echo paid >> payments"
both = pytest.mark.parametrize("host", ["claude", "codex"])


def payments(place):
    file = place.repository / "payments"
    return len(file.read_text().split()) if file.exists() else 0


@both
def test_a_command_runs_once_after_approval_and_never_after_a_rejection(place, host):
    place.install(host)
    place.start(host, "git status", PAY, PAY, PAY)

    environment = place.pending()["action"]["environment"]
    assert environment["workspace"] == str(place.repository)
    assert (environment["host"], len(environment["revision"])) == (socket.gethostname(), 40)
    assert payments(place) == 0
    place.decide("approve")
    place.decide("reject", reason="one payment is enough")

    status, _, rejected, repeated = place.finish()
    assert payments(place) == 1
    assert "nothing to commit" in status
    assert "one payment is enough" in rejected and "one payment is enough" in repeated
    states = [it["state"] for it in place.requests()]
    assert states == ["rejected", "rejected", "succeeded", "succeeded"]


@both
def test_a_call_that_outlasts_the_wait_is_blocked_and_its_repeat_finds_the_request(place, host):
    seen = []

    def approve_late(results):
        if len(results) == 2:
            seen.append(payments(place))
            place.decide("approve")

    place.install(host, "--wait", "1s")
    place.model.on_turn = approve_late
    place.start(host, PAY, PAY, PAY)

    first, second, _ = place.finish()
    assert "exactly the same call again" in first and "exactly the same call again" in second
    assert (seen, payments(place)) == ([0], 1)
    assert [it["state"] for it in place.requests()] == ["succeeded"]


@both
def test_nothing_runs_whatever_has_failed(place, host, tmp_path):
    program = tmp_path / "haltgate"
    shutil.copy(HALTGATE, program)
    faults = [
        lambda: place.key_file.write_text("hg_wrong"),
        lambda: (place.key_file.write_text(place.grant.key), place.grant.act("revoke")),
        place.plane.kill,
        program.unlink,
        lambda: None,
    ]
    place.install(host, "--wait", "1s", program=program)
    place.plane.call("policy", {"text": "[defaults]\ntier = 'automatic'"})
    place.model.on_turn = lambda results: results and faults[len(results) - 1]()
    place.start(host, *[PAY] * 5)

    _, wrong_key, revoked, down, _ = place.finish()
    assert payments(place) == 1
    assert "unknown token" in wrong_key and "revoked" in revoked and "not be checked" in down


@both
def test_an_approval_is_void_once_the_revision_has_changed(place, host):
    place.install(host)
    place.start(host, PAY)
    place.pending()
    place.commit()
    place.decide("approve")

    assert "has not run" in place.finish()[0]
    assert payments(place) == 0
    assert [it["void_because"] for it in place.requests()] == ["action_changed"]


def test_an_approval_does_not_answer_for_the_hosts_own_rules(place):
    place.install("claude")
    place.start("claude", PAY, trusts_commands=False)
    place.decide("approve")
    place.finish()
    assert payments(place) == 0


@both
def test_a_malformed_event_blocks(place, host):
    assert place.haltgate("hook", host, input=place.event("ls")).returncode == 0
    for event in [
        "",
        "[]",
        place.event("ls")[:-1],
        place.event("ls", cwd="here"),
        place.event("ls", hook_event_name="BeforeTool"),
        place.event("ls").replace('"command"', '"command": "rm -r .", "command"'),
        place.event("ls" + " " * 70_000_000),
    ]:
        done = place.haltgate("hook", host, input=event)
        assert (done.returncode, done.stdout) == (2, ""), event[:200]
        assert "malformed" in done.stderr


def test_the_hook_answers_in_time_when_the_control_plane_hangs(place):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        done = place.haltgate("hook", "codex", "--wait=0s", "--url", url, input=place.event("ls"))
    assert done.returncode == 2 and "has not run" in done.stderr
