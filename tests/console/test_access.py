"""Signing in and out, and what each role is offered."""

import pytest
from playwright.sync_api import expect

import haltgate


def test_only_a_persons_token_signs_in(console, plane):
    console.expects_failed_requests = True
    console.go("grants")
    for token, refusal in [
        ("guess", "That token is unknown"),
        (plane.gate_token, "That is a gate's token"),
        (plane.grant().key, "That is a grant's key"),
    ]:
        console.offer(token)
        expect(console.page.get_by_role("alert")).to_contain_text(refusal)

    console.offer(plane.admin_token)
    expect(console.page.get_by_role("heading", name="Grants")).to_be_visible()


def test_a_session_lasts_through_a_reload_until_signing_out(console, plane):
    console.sign_in()
    console.page.reload()
    expect(console.connection).to_have_text("Live")
    assert plane.admin_token not in console.page.content() + console.page.url

    console.button("Sign out").click()
    expect(console.button("Sign in")).to_be_visible()
    assert console.page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_revoking_a_token_signs_it_out(console, plane):
    console.expects_failed_requests = True
    console.sign_in(role="viewer")
    plane.call("tokens/viewer/revoke", {})
    expect(console.page.get_by_role("alert")).to_have_text("Your token has been revoked.")
    expect(console.button("Sign in")).to_be_visible()


@pytest.mark.parametrize(
    ("role", "may_stop", "on_a_request"),
    [
        ("operator", True, ["Reassign"]),
        ("approver", False, ["Reassign", "Reject", "Approve"]),
        ("viewer", False, []),
    ],
)
def test_a_role_is_offered_only_what_it_may_do(console, plane, ask, role, may_stop, on_a_request):
    grant = plane.grant()
    ask(grant, "deploy")
    console.sign_in(role=role)

    expect(console.row(grant.name)).to_be_visible()
    for stop in ["Pause all", f"Pause {grant.name}", f"Revoke {grant.name}"]:
        expect(console.button(stop)).to_have_count(int(may_stop))

    console.go("approvals")
    card = console.main.get_by_role("article")
    expect(card).to_contain_text("deploy")
    expect(card.get_by_role("button")).to_have_text(on_a_request)


def test_a_confined_token_is_shown_its_tree_and_an_observer_for_what_it_is(console, plane):
    team, other = plane.grant(name="search"), plane.grant()
    lead = plane.call("tokens", {"name": "lead", "role": "operator", "under": team.name})["key"]
    trial = plane.call("tokens", {"name": "trial", "role": "observer"})["key"]
    console.go("grants")
    console.offer(lead)
    expect(console.button("Pause search")).to_be_visible()
    expect(console.page.get_by_role("banner")).to_contain_text("under search")
    expect(console.button("Pause all")).to_have_count(0)

    with haltgate.Gate.connect(plane.url, trial) as gate:
        for grant in (team, other):
            plane.call(f"grants/{grant.name}/pause", {})
            gate.admit(grant.key).close()
        console.go("gates")
        expect(console.main).to_contain_text("enforces nothing")
        expect(console.page.get_by_role("alert")).to_contain_text("1 gate only observing")
        expect(console.row("search")).to_contain_text("Paused")
        for place in ("overview", "gates", "grants", "stops", "audit", "approvals"):
            console.go(place)
            expect(console.main.locator(".loading")).to_have_count(0)
            expect(console.main).not_to_contain_text(other.name)
    console.go("grants/search")
    expect(console.button("Edit limits search")).to_be_visible()
    expect(console.button("Resume search")).to_have_count(0)
