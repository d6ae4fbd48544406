"""The approval queue."""

from playwright.sync_api import expect


def test_an_approver_reads_the_whole_action_and_approves_it(console, plane, ask):
    console.sign_in("approvals", role="approver")
    expect(console.main).to_contain_text("Nothing is waiting")

    memo = "word " * 400 + "and the end"
    approval = ask(
        plane.grant(name="billing"),
        "refund",
        arguments={"cents": 4200, "memo": memo},
        environment={"host": "worker-3"},
        effect="Returns one payment",
    )
    card = console.main.get_by_role("article")
    expect(card.get_by_role("code")).to_have_text(["4200", memo, "worker-3"])
    expect(card).to_contain_text("Returns one payment")
    expect(console.page).to_have_title("(1) Approvals · Haltgate")

    console.button("Approve refund for billing").click()
    console.confirm("Approve", reason="matches the ticket")
    console.dismiss("Approved")
    expect(console.main).to_contain_text("Nothing is waiting")
    decided = plane.call(f"approvals/{approval}")
    assert (decided["state"], decided["reason"]) == ("approved", "matches the ticket")
    assert decided["decided_by"] == "approver"

    console.go("audit")
    expect(console.row("Approval: requested")).to_contain_text("tool refund")
    expect(console.row("Approval: approved")).to_contain_text("matches the ticket")


def test_a_long_action_is_whole_on_its_own_page_and_before_a_decision(console, plane, ask):
    memo = "word " * 1000 + "and the end"
    ask(plane.grant(name="billing"), "refund", arguments={"memo": memo})
    console.sign_in("approvals")
    link = console.main.get_by_role("link", name="Read this long action in full")
    expect(link).to_be_visible()
    expect(console.main).not_to_contain_text("word word")

    console.button("Approve refund for billing").click()
    expect(console.page.get_by_role("dialog")).to_contain_text(memo)
    console.page.keyboard.press("Escape")
    link.click()
    expect(console.main).to_contain_text(memo)


def test_rejecting_and_reassigning_touch_only_their_own_request(console, plane, ask):
    grant = plane.grant(name="ops")
    drop, deploy = ask(grant, "drop_table"), ask(grant, "deploy")
    plane.call("tokens", {"name": "release-team", "role": "approver"})
    console.sign_in("approvals")

    console.button("Reject drop_table for ops").click()
    console.confirm("Reject")
    console.dismiss("Rejected")
    console.button("Reassign deploy for ops").click()
    console.dialog.get_by_label("token").fill("release-team")
    console.confirm("Reassign")
    console.dismiss("assigned to release-team")

    assert plane.call(f"approvals/{drop}")["state"] == "rejected"
    reassigned = plane.call(f"approvals/{deploy}")
    assert (reassigned["state"], reassigned["approver"]) == ("pending", "release-team")


def test_an_approver_withdraws_what_they_have_just_approved(console, plane, ask):
    approval = ask(plane.grant(name="ops"), "deploy")
    console.sign_in("approvals", role="approver")
    console.button("Approve deploy for ops").click()
    console.confirm("Approve")
    console.dismiss("Approved")

    console.button("Withdraw deploy for ops").click()
    console.confirm("Withdraw", reason="wrong host")
    console.dismiss("cancelled before it ran")

    expect(console.main.get_by_role("article")).to_contain_text("wrong host")
    expect(console.main.get_by_role("button")).to_have_count(0)
    assert plane.call(f"approvals/{approval}")["void_because"] == "withdrawn"
    console.go("stops")
    console.main.get_by_role("link", name="Withdraw").click()
    expect(console.main).to_contain_text("Cancelled: 1 action")


def test_a_revocations_receipt_lists_the_actions_that_it_cancelled(console, plane, ask):
    ask(plane.grant(name="ops"), "deploy")
    console.sign_in()

    console.button("Revoke ops").click()
    console.confirm("Revoke")
    expect(console.dialog).to_contain_text("Cancelled: 1 action")
    console.dialog.get_by_role("link", name="deploy").click()
    expect(console.main.get_by_role("article")).to_contain_text("It was cancelled before it ran")
