"""What each view shows, as it changes, and when there is nothing to show."""

import re

import pytest
from playwright.sync_api import expect

# The most grants that the API looks at for one page.
PAGE_SCAN = 5000


def test_the_tree_says_why_a_grant_is_held_and_follows_changes(console, plane):
    console.sign_in()
    expect(console.main).to_contain_text("No grants yet")

    team = plane.grant(name="team", owner="search-team", budget=5000, review="7d")
    plane.grant(name="worker", parent="team")
    for text in ["search-team", "Active", "0 of 5K", "in 7 d"]:
        expect(console.row("team")).to_contain_text(text)

    console.button("Grants below team").click()
    expect(console.row("worker")).to_contain_text("Active")
    team.act("pause")
    expect(console.row("worker")).to_contain_text(re.compile("Paused.*with team"))


def test_a_search_reads_on_past_pages_without_a_match(console, plane):
    names = [f"agent-{number:04}" for number in range(PAGE_SCAN)] + ["zebra"]
    rows = [{"row": 1, "grant": {"name": name, "owner": "tests"}} for name in names]
    plane.call("imports", {"rows": rows})
    console.sign_in()
    listed = console.main.locator("tbody tr")

    expect(listed).to_have_count(50)
    console.button("Show more").click()
    expect(listed).to_have_count(100)
    console.page.get_by_label("Search grants").fill("ZEBRA")
    expect(listed).to_have_text([re.compile("^zebra")])
    console.page.get_by_label("Search grants").fill("unicorn")
    expect(console.main).to_contain_text("No grants match")


def test_a_gate_is_listed_until_it_closes(console, gate):
    console.sign_in("gates")
    expect(console.main.locator("tbody tr")).to_have_text([re.compile(r"Live.*\d m?s ago")])
    gate.close()
    expect(console.main).to_contain_text("No gates")


def test_the_audit_trail_follows_filters_and_verifies(console, plane):
    grant = plane.grant()
    console.sign_in("audit")
    entries = console.main.locator("tbody tr")
    expect(entries.first).to_contain_text(f"Created {grant.name}")

    grant.act("revoke", reason="leaked key")
    expect(entries.first).to_contain_text(re.compile("Revoked.*token:admin.*leaked key"))

    console.page.get_by_label("Event").fill("created")
    console.button("Filter").click()
    expect(entries).to_have_text([re.compile(f"^Created {grant.name}")])
    console.button("Verify the chain").click()
    expect(console.main.get_by_role("status")).to_contain_text("The chain is sound")


def test_a_viewer_reads_the_trail_and_reaches_its_receipts(console, plane):
    receipt = plane.grant().act("pause")
    console.sign_in("audit", role="viewer")
    console.main.get_by_role("link", name=str(receipt["id"]), exact=True).click()
    expect(console.main.get_by_role("region", name="Receipt")).to_be_visible()


def test_a_view_says_that_it_is_loading_or_why_it_cannot(console):
    console.expects_failed_requests = True
    console.page.route(re.compile(r"/v1/grants\?"), lambda unanswered: None)
    console.sign_in()
    expect(console.main.get_by_role("status")).to_have_text("Loading grants…")

    console.go("grants/nobody")
    expect(console.main.get_by_role("alert")).to_contain_text("nobody")
    expect(console.main.get_by_role("status")).to_have_count(0)


def test_an_outage_is_announced_and_recovered_from(console, plane):
    console.expects_failed_requests = True
    grant = plane.grant()
    console.sign_in()
    expect(console.row(grant.name)).to_contain_text("Active")

    plane.kill()
    expect(console.connection).to_have_text("Disconnected")
    expect(console.page.get_by_role("alert")).to_contain_text("What you see is from")
    expect(console.row(grant.name)).to_be_visible()

    plane.start()
    grant.act("pause")
    expect(console.row(grant.name)).to_contain_text("Paused")
    expect(console.connection).to_have_text("Live")
    expect(console.page.get_by_role("alert")).to_have_count(0)


def test_every_view_fits_a_phone(console, plane, gate, ask):
    long = "w" * 64
    grant = plane.grant(name=long, owner=long, purpose=long)
    ask(grant, long, arguments={long: long * 4})
    receipt = grant.act("pause", reason=long)
    console.page.set_viewport_size({"width": 360, "height": 740})
    console.sign_in()

    for place, last_to_load in {
        "overview": ".spenders",
        "grants": "table",
        f"grants/{long}": ".audit-trail",
        "approvals": "article",
        "gates": ".gates",
        "stops": ".stops",
        f"stops/{receipt['id']}": ".gate-outcomes",
        "audit": ".audit-trail",
    }.items():
        console.go(place)
        expect(console.main.locator(last_to_load)).to_be_visible()
        assert console.page.evaluate("document.documentElement.scrollWidth") <= 360, place
        expect(console.button("Pause all")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    ("place", "says"),
    [
        ("approvals/stats", "There is no such page"),
        ("stops/nine", "There is no such page"),
        ("constructor", "There is no such page"),
        ("grants/../tokens", "There is no such page"),
        ("grants?state=bogus", "No state is called “bogus”, so all are listed"),
    ],
)
def test_a_wrong_address_is_named_and_the_console_stays_live(console, plane, place, says):
    console.sign_in(place)
    expect(console.main).to_contain_text(says)
    plane.call("fleet/pause", {})
    expect(console.button("Resume all")).to_be_visible()


def test_back_returns_to_the_branches_that_were_open(console, plane):
    for name in ["org", "org/team", "org/team/agent"]:
        plane.grant(name=name)
    console.sign_in()
    console.button("Grants below org").click()
    console.button("Grants below org/team").click()
    console.main.get_by_role("link", name="agent").click()
    expect(console.main.get_by_role("heading", name="History")).to_be_visible()
    console.page.go_back()
    expect(console.row("agent")).to_contain_text("Active")
