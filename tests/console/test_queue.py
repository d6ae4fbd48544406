"""Working through a long queue of requests."""

import re

from playwright.sync_api import expect


def card(console, tool):
    link = console.page.get_by_role("link", name=tool, exact=True)
    return console.main.get_by_role("article").filter(has=link)


def decide_by_keys(console, key, verb, outcome):
    console.page.keyboard.press(key)
    expect(console.button(verb)).to_be_enabled()
    console.page.keyboard.press("Enter")
    expect(console.dialog.get_by_role("status")).to_contain_text(outcome)
    console.page.keyboard.press("Escape")


def test_the_oldest_come_first_and_a_keyboard_works_through_them(console, plane, ask):
    grant = plane.grant()
    ids = [ask(grant, f"tool{number}") for number in range(103)]
    plane.call("tokens", {"name": "colleague", "role": "approver"})
    plane.call(f"approvals/{ids[1]}/reassign", {"to": "colleague"})
    console.sign_in("approvals?show=mine", role="approver")
    tools = console.main.get_by_role("article").get_by_role("heading", level=2)
    expect(tools).to_have_text([f"tool{number}" for number in [0, *range(2, 101)]])

    for key in "jjjjjjk":
        console.page.keyboard.press(key)
    expect(card(console, "tool5")).to_be_focused()
    decide_by_keys(console, "a", "Approve", "Approved")
    expect(card(console, "tool6")).to_be_focused()
    decide_by_keys(console, "r", "Reject", "Rejected")
    expect(card(console, "tool7")).to_be_focused()
    expect(card(console, "tool7")).to_be_in_viewport(ratio=0.9)
    assert plane.call(f"approvals/{ids[5]}")["reason"] is None

    console.main.get_by_role("link", name="Decided").click()
    expect(tools).to_have_text(["tool6", "tool5"])


def test_commands_and_patches_are_lines_and_diffs(console, plane, ask):
    grant = plane.grant()
    ask(grant, "patch", arguments={"edits": [{"diff": "@@ -1 +1 @@\n-old\n+new"}]})
    ask(grant, "shell", arguments=["bash", "-lc", "cd /srv\nrm -r cache"])
    console.sign_in("approvals")

    patch = card(console, "patch")
    expect(patch.locator("[data-change=removed]")).to_have_text("-old↵")
    expect(patch.locator("[data-change=added]")).to_have_text("+new")
    words = card(console, "shell").get_by_role("listitem")
    expect(words).to_have_text(["bash", "-lc", "cd /srv↵rm -r cache"])
    assert words.last.inner_text().splitlines() == ["cd /srv↵", "rm -r cache"]


def test_a_card_shows_the_note_and_the_pause(console, plane, ask):
    grant = plane.grant(name="ops")
    approval = ask(grant, "deploy")
    plane.call(f"approvals/{approval}/reassign", {"to": "admin", "reason": "you know this host"})
    grant.act("pause")
    console.sign_in("approvals")

    expect(card(console, "deploy")).to_contain_text(re.compile("Grant paused.*you know this host"))
    console.button("Approve deploy for ops").click()
    expect(console.dialog).to_contain_text("It cannot run while its grant is held")


def test_a_dialog_stops_asking_once_a_colleague_has_decided(console, plane, ask):
    approval = ask(plane.grant(name="ops"), "deploy")
    console.sign_in("approvals", role="approver")
    console.button("Approve deploy for ops").click()
    plane.call(f"approvals/{approval}/reject", {"reason": "wrong host"})

    expect(console.dialog.get_by_role("button")).to_have_text(["Close"])
    console.dismiss(re.compile("Rejected.*Decided by admin: wrong host"))


def test_a_decision_whose_answer_was_lost_is_shown_once_it_is_known(console, plane, ask):
    console.expects_failed_requests = True
    ask(plane.grant(name="ops"), "deploy")
    console.sign_in("approvals")

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    console.page.route(re.compile("/approve$"), lose_the_answer)
    console.button("Approve deploy for ops").click()
    console.confirm("Approve")
    expect(console.dialog.get_by_role("status")).to_contain_text("Approved")
    expect(console.dialog).not_to_contain_text("Outcome unknown")
