"""Finding who did what, and when."""

import re
from datetime import datetime, timedelta

from playwright.sync_api import expect


def rows(console):
    return console.main.get_by_role("table", name="Audit trail").locator("tbody tr")


def test_a_child_says_who_stopped_its_parent_however_much_has_happened_since(console, plane):
    team, _, other = (plane.grant(name=name) for name in ["team", "team/agent", "team/other"])
    team.act("pause", reason="looping")
    for _ in range(600):
        other.act("pause")
    console.sign_in("grants/team/agent")

    notice = console.main.locator(".notice")
    expect(notice).to_contain_text(re.compile("team is paused.*By token:admin, .*looping"))
    expect(rows(console)).to_have_text(
        [re.compile("^Paused team.*looping"), re.compile("^Created")]
    )


def test_decisions_verbs_and_times_filter_the_trail(console, plane, ask):
    grant = plane.grant()
    for verb, cents in [("approve", 12), ("reject", 9500)]:
        plane.call(f"approvals/{ask(grant, 'refund', arguments={'cents': cents})}/{verb}", {})
    grant.act("revoke")
    console.sign_in("audit")

    for kind, row in {
        "approved": 'refund.*"cents":12',
        "rejected": "9500",
        "revoke": "Revoked",
    }.items():
        console.page.get_by_label("Event").fill(kind)
        console.button("Filter").click()
        expect(rows(console)).to_have_text([re.compile(row)])

    an_hour_ago = (datetime.now().astimezone() - timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M")
    console.page.get_by_label("Until").fill(an_hour_ago)
    console.button("Filter").click()
    expect(console.main).to_contain_text("No entries match")
    console.page.get_by_label("Until").fill("")
    console.page.get_by_label("From").fill(an_hour_ago)
    console.button("Filter").click()
    expect(rows(console)).to_have_count(1)


def test_new_entries_wait_while_a_full_page_is_being_read(console, plane):
    grant = plane.grant()
    for _ in range(60):
        grant.act("pause")
    console.sign_in("audit")
    expect(rows(console)).to_have_count(50)
    before = rows(console).all_text_contents()

    grant.act("resume")
    show = console.button("Show new entries (1)")
    expect(show).to_be_visible()
    assert rows(console).all_text_contents() == before
    show.click()
    expect(rows(console).first).to_contain_text("Resumed")
    console.button("Look further back").click()
    expect(rows(console).last).to_contain_text("Founded")
