"""Stopping real streams from the console: the preview, the stop and its receipt."""

import re
import signal

import pytest
from playwright.sync_api import expect


def test_revoking_ends_a_running_stream_and_shows_the_receipt(console, plane, start_stream):
    team = plane.grant(name="team")
    stream = start_stream(plane.grant(name="worker", parent="team"))
    bystander = start_stream(plane.grant(name="bystander"))
    console.sign_in()
    expect(console.row("team").locator("[data-label='Tokens/s']")).to_have_text(re.compile(r"^\d"))

    console.button("Revoke team").click()
    expect(console.dialog.get_by_role("listitem")).to_have_text(["team", "team/worker"])
    stream.until_it_flows()

    console.confirm("Revoke", reason="runaway loop")
    receipt = console.dialog.get_by_role("region", name="Receipt")
    expect(receipt.get_by_role("status")).to_contain_text("1 of 1 gate confirmed")
    expect(receipt).to_contain_text("runaway loop")
    expect(receipt.locator("td[data-label='Requests cut']")).to_have_text("1")
    expect(receipt.locator("td[data-label='Still open']")).to_have_text("0")
    stream.until_refused_as("revoked")
    bystander.until_it_flows()
    assert team.show()["state"] == "revoked"

    console.dismiss("Complete")
    expect(console.row("team")).to_contain_text("Revoked")
    console.go("stops")
    expect(console.main.get_by_role("img", name="Stop latency").locator("circle")).to_have_count(1)
    console.main.get_by_role("link", name="Revoke team").click()
    expect(console.main.get_by_role("region", name="Receipt")).to_contain_text("runaway loop")


def test_a_receipt_is_not_complete_until_a_silent_gate_is_heard_from(console, plane, engine):
    grant = plane.grant()
    console.sign_in()
    console.button(f"Revoke {grant.name}").click()
    verdict = console.dialog.get_by_role("status")

    engine.send_signal(signal.SIGSTOP)
    console.confirm("Revoke")
    expect(verdict).to_contain_text("Committed, but not complete")
    engine.send_signal(signal.SIGCONT)
    expect(verdict).to_contain_text("Complete in")


def test_the_fleet_switch_holds_every_stream_until_it_is_resumed(console, plane, start_stream):
    grant = plane.grant()
    stream = start_stream(grant)
    console.sign_in()

    console.button("Pause all").click()
    console.confirm("Pause")
    console.dismiss("1 of 1 gate confirmed")
    stream.until_refused_as("paused")
    banner = console.page.get_by_role("alert").filter(has_text="The whole fleet is paused")
    expect(banner).to_be_visible()
    expect(console.row(grant.name)).to_contain_text("with the whole fleet")

    console.button("Resume all").click()
    console.confirm("Resume")
    console.dismiss("1 of 1 gate confirmed")
    stream.until_it_flows()
    expect(banner).to_have_count(0)


def test_a_keyboard_alone_finds_pauses_and_resumes_a_grant(console, plane, start_stream):
    plane.grant(name="bystander")
    stream = start_stream(plane.grant(name="crawler"))
    console.sign_in()
    keyboard = console.page.keyboard

    expect(console.row("bystander")).to_be_visible()
    keyboard.press("/")
    keyboard.insert_text("crawl")
    expect(console.main.locator("tbody tr")).to_have_text([re.compile("^crawler")])
    keyboard.press("ArrowDown")
    keyboard.press("Tab")
    # Held down, it repeats, which must not confirm the dialog that it opened.
    keyboard.down("Enter")
    keyboard.down("Enter")
    keyboard.up("Enter")
    expect(console.dialog.get_by_role("button")).to_have_text(["Cancel", "Pause"])
    expect(console.button("Pause")).to_be_enabled()
    keyboard.press("Enter")
    expect(console.dialog.get_by_role("status")).to_contain_text("Complete")
    stream.until_refused_as("paused")

    keyboard.press("Escape")
    expect(console.button("Resume crawler")).to_be_focused()
    keyboard.press("Enter")
    expect(console.dialog.get_by_role("heading", name="Resume crawler")).to_be_visible()
    expect(console.button("Resume")).to_be_enabled()
    keyboard.press("Enter")
    stream.until_it_flows()


def test_resuming_does_not_undo_a_newer_pause(console, plane):
    console.expects_failed_requests = True
    grant = plane.grant()
    grant.act("pause")
    console.sign_in()

    console.button(f"Resume {grant.name}").click()
    grant.act("resume")
    grant.act("pause", reason="a second incident")
    console.confirm("Resume")

    expect(console.dialog.get_by_role("alert")).to_contain_text("Nothing was changed")
    assert grant.show()["state"] == "paused"


def test_a_stop_whose_answer_is_lost_is_unknown_and_safe_to_repeat(console, plane):
    console.expects_failed_requests = True
    grant = plane.grant()
    console.sign_in()

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    console.page.route(re.compile(r"/pause\?wait_ms"), lose_the_answer, times=1)
    console.button(f"Pause {grant.name}").click()
    console.confirm("Pause")
    expect(console.dialog.get_by_role("alert")).to_contain_text("Outcome unknown")
    [first] = plane.call("fleet")["recent_stops"]

    console.button("Try again").click()
    expect(console.dialog.get_by_role("link", name=str(first), exact=True)).to_be_visible()
    assert plane.call("fleet")["recent_stops"] == [first]


def test_a_resume_that_frees_nothing_says_what_still_holds(console, plane):
    team, agent = plane.grant(name="team"), plane.grant(name="team/agent", expires="1s")
    team.act("pause")
    agent.act("pause")
    console.sign_in("grants/team/agent")
    expect(console.main).to_contain_text("team/agent is expired")

    console.button("Resume team/agent").click()
    console.confirm("Resume")
    expect(console.dialog.locator("[data-tone=good]")).to_have_count(0)
    console.dismiss(re.compile("Still held.*team/agent is expired"))
    console.button("Extend team/agent").click()
    console.dialog.get_by_label("New expiry").fill("1d")
    console.confirm("Extend")
    console.dismiss(re.compile("Still held.*team is paused.*haltgate resume team"))


def test_a_top_up_in_between_does_not_refuse_a_resume(console, plane):
    grant = plane.grant(budget=10)
    grant.act("pause")
    console.sign_in()
    console.button(f"Resume {grant.name}").click()
    grant.act("top-up", tokens=5)
    console.confirm("Resume")
    console.dismiss("Complete")
    assert grant.show()["state"] == "active"


@pytest.mark.parametrize("lease_s", [4])
def test_a_pending_receipt_completes_though_the_control_plane_was_killed(console, plane, engine):
    console.expects_failed_requests = True
    grant = plane.grant()
    console.sign_in()
    console.button(f"Revoke {grant.name}").click()
    console.dialog.get_by_label("Reason").fill("now")
    engine.send_signal(signal.SIGSTOP)
    console.confirm("Revoke")
    expect(console.dialog.get_by_role("status")).to_contain_text("not complete")

    plane.kill()
    plane.start()
    console.dismiss("Every lease from before this write has run out")
    console.go("stops")
    expect(console.row(f"Revoke {grant.name}")).to_contain_text("Complete")


def test_a_long_reason_is_kept_whole_or_refused_in_words(console, plane):
    grant = plane.grant()
    console.sign_in()
    console.button(f"Pause {grant.name}").click()
    console.confirm("Pause", reason="é" * 600)
    expect(console.dialog.get_by_role("alert")).to_contain_text("176 bytes too long")
    assert grant.show()["state"] == "active"

    console.confirm("Pause", reason="é" * 500)
    console.dismiss("Complete")
    assert grant.show()["state_cause"]["reason"] == "é" * 500
