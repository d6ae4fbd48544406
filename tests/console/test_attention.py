"""What needs attention is on the first view, and can be dealt with there."""

import re
import signal

import pytest
from harness import TIMEOUT_S, until
from playwright.sync_api import expect


def spend(gate, grant, tokens, model="small"):
    with gate.admit(grant.key, model=model) as permit:
        while (verdict := permit.spend(tokens)).held:
            permit.wait(timeout=TIMEOUT_S)
        return verdict


def section(console, name):
    return console.main.get_by_role("region", name=name)


@pytest.mark.parametrize("lease_s", [2])
def test_a_gate_that_vanished_stays_in_trouble_until_it_is_forgotten(console, plane, engine):
    grant = plane.grant()
    console.sign_in("")
    engine.send_signal(signal.SIGSTOP)
    troubled = section(console, "Gates in trouble")
    expect(troubled.locator(".badge[data-tone=bad]")).to_have_text("Lost")
    expect(console.page.get_by_role("alert")).to_contain_text("No enforcing gate is live")

    console.go("grants")
    console.button(f"Revoke {grant.name}").click()
    console.confirm("Revoke")
    console.dismiss(re.compile("No gate was live.*1 gate lost: gpu-1"))

    console.go("gates")
    console.button("Forget gpu-1").click()
    console.confirm("Forget")
    console.dismiss("Complete")
    expect(console.main).to_contain_text("No gates")
    expect(console.page.get_by_role("alert")).to_have_count(0)


def test_a_budget_that_refuses_prompts_is_named_and_topped_up_in_place(console, plane, gate):
    team, agent = plane.grant(name="team", budget=100), plane.grant(name="team/agent")
    plane.grant(name="free")
    assert spend(gate, agent, 60) and spend(gate, agent, 60).reason == "exhausted"
    console.sign_in("grants/team/agent")
    expect(console.main).to_contain_text("team has 40 of its budget of 100 tokens left")
    expect(console.row("team").last).to_contain_text("Budget exhausted")
    console.go("grants/free")
    expect(console.main.locator("[data-key=Remaining] dd")).to_have_text("unlimited")

    console.go("overview")
    expect(console.row("team")).to_contain_text("Exhausted")
    console.button("Top up team").click()
    console.dialog.get_by_label("Tokens to add").fill("1,5")
    console.confirm("Top up")
    expect(console.dialog.get_by_role("alert")).to_contain_text("needs a whole number")
    console.dialog.get_by_label("Tokens to add").fill("1.5k")
    console.confirm("Top up")
    console.dismiss("Complete")
    assert team.show()["budget"] == 1600
    expect(console.row("team")).to_have_attribute("data-settled", "")


def test_the_fastest_spender_is_first_however_deep_and_usage_is_charted(
    console, plane, gate, start_stream
):
    slow, _, deep = (plane.grant(name=name) for name in ["slow", "org", "org/deep"])
    assert spend(gate, slow, 3, model="large")
    start_stream(deep)
    until(lambda: slow.spent() and deep.spent() > 3, "the usage")
    console.sign_in("")
    expect(section(console, "Fastest spenders").get_by_role("link").first).to_have_text("org/deep")

    legend = console.main.get_by_role("figure").get_by_role("listitem")
    expect(legend).to_have_text([re.compile("^org"), "slow3"])
    console.page.get_by_label("Group by").select_option("model")
    expect(legend).to_have_text([re.compile("^small"), "large3"])
    expect(console.main.get_by_role("figure").locator("rect.series-1")).to_have_count(1)


def test_limits_are_edited_and_a_review_renewed_in_place(console, plane):
    grant = plane.grant(name="team", budget=5000, per="day", check_in="1h", review="1s")
    console.sign_in("")
    console.button("Renew team").click()
    console.dialog.get_by_label("Next review").fill("7d")
    console.confirm("Renew")
    console.dismiss("Complete")

    console.go("grants/team")
    console.button("Edit limits team").click()
    grant.act("edit", budget=7000)
    console.dialog.get_by_label("Rate").fill("60k/min")
    console.dialog.get_by_label("Check-in").fill("")
    console.confirm("Save")
    console.dismiss("Complete")
    shown = grant.show()
    limits = [shown[field] for field in ["state", "budget", "per", "rate", "check_in"]]
    assert limits == ["active", 7000, "day", "60000/min", None]


def test_a_model_is_paused_and_resumed(console, plane, start_stream):
    stream = start_stream(plane.grant())
    console.sign_in("")
    console.button("Pause a model").click()
    console.dialog.get_by_label("Model").fill("small")
    console.confirm("Pause", reason="bad weights")
    console.dismiss("1 of 1 gate confirmed")
    stream.until_refused_as("paused")
    expect(section(console, "Paused models")).to_contain_text(
        re.compile("token:admin.*bad weights")
    )
    expect(console.page.get_by_role("alert")).to_contain_text("1 model paused")

    console.button("Resume small").click()
    console.confirm("Resume")
    stream.until_it_flows()


def test_on_a_phone_no_new_concern_moves_a_button_and_a_double_tap_does_nothing(phone, plane):
    first, _ = plane.grant(name="first", budget=0), plane.grant(name="second", budget=0)
    phone.page.clock.install()
    phone.sign_in("")
    top_up = phone.button("Top up second")
    top_up.scroll_into_view_if_needed()
    before = top_up.bounding_box()

    first.act("top-up", tokens=10)
    plane.grant(name="another", budget=0)
    expect(phone.row("another")).to_be_attached()
    expect(phone.row("first")).to_have_attribute("data-settled", "")
    assert top_up.bounding_box() == pytest.approx(before, abs=1)

    phone.stop_the_clock()
    top_up.tap()
    cancel = phone.dialog.get_by_role("button", name="Cancel").bounding_box()
    phone.page.touchscreen.tap(cancel["x"] + 9, cancel["y"] + 9)
    phone.page.clock.resume()
    expect(phone.button("Top up")).to_be_enabled()


def test_a_write_in_doubt_goes_on_showing_what_it_will_send(console, plane):
    console.expects_failed_requests = True
    grant = plane.grant(name="team", budget=0)
    console.sign_in("")
    console.page.route(re.compile("/top-up"), lambda route: route.abort(), times=1)
    console.button("Top up team").click()
    console.dialog.get_by_label("Tokens to add").fill("5M")
    console.confirm("Top up")

    expect(console.dialog.get_by_role("alert")).to_contain_text("Outcome unknown")
    expect(console.dialog.get_by_label("Tokens to add")).not_to_be_editable()
    console.button("Try again").click()
    console.dismiss("Complete")
    assert grant.show()["budget"] == 5_000_000
