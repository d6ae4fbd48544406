"""A press does what it was aimed at: nothing moves under it, and no dialog takes it early."""

import pytest
from playwright.sync_api import expect


def place(control):
    return pytest.approx(control.bounding_box(), abs=1)


def centre(control):
    box = control.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def card(console, tool):
    return console.main.get_by_role("article").filter(has_text=tool)


def test_a_card_that_a_colleague_decides_stays_greyed_and_moves_nothing(console, plane, ask):
    grant = plane.grant(name="shop")
    tools = ["first", "second", "third", "fourth"]
    first, second, _, _ = (ask(grant, tool, arguments={"cents": 12}) for tool in tools)
    console.sign_in("approvals")
    approve = console.button("Approve second for shop")
    approve.hover()
    before, pointer = place(approve), centre(approve)
    next_before = place(console.button("Approve third for shop"))

    plane.call(f"approvals/{first}/reject", {"reason": "word " * 200})
    ask(grant, "fifth")
    expect(card(console, "fifth")).to_be_attached()
    expect(card(console, "first")).to_contain_text("Rejected")
    expect(card(console, "first")).to_have_attribute("data-settled", "")
    assert approve.bounding_box() == before

    plane.call(f"approvals/{second}/approve", {})
    expect(card(console, "second")).to_contain_text("Approved")
    assert console.button("Approve third for shop").bounding_box() == next_before
    console.page.mouse.click(*pointer)
    expect(console.dialog).to_have_count(0)


def test_a_new_request_at_the_top_of_a_list_moves_nothing(console, plane, ask):
    grant = plane.grant(name="shop")
    ask(grant, "first")
    console.sign_in("approvals?show=all")
    approve = console.button("Approve first for shop")
    approve.hover()
    before = place(approve)

    ask(grant, "second")

    expect(console.main.get_by_role("article").first).to_contain_text("second")
    assert approve.bounding_box() == before


def test_no_change_above_a_grant_moves_it_from_under_the_pointer(console, plane):
    ended, _, _ = (plane.grant(name=name) for name in "bcd")
    plane.call("fleet/pause", {})
    console.sign_in()
    expect(console.button("Resume all")).to_be_visible()
    revoke = console.button("Revoke c")
    revoke.hover()
    before = place(revoke)

    plane.call("fleet/resume", {})
    expect(console.button("Resume all")).to_have_count(0)
    assert revoke.bounding_box() == before

    for name in ["a1", "a2"]:
        plane.grant(name=name)
        expect(console.row(name)).to_be_attached()
        assert revoke.bounding_box() == before

    ended.act("revoke")
    ended.act("archive")
    expect(console.row("b")).to_contain_text("Archived")
    assert revoke.bounding_box() == before


def test_nothing_moves_on_a_phone(phone, plane, ask):
    revoked, paused, last = (plane.grant(name=name) for name in "bcd")
    phone.sign_in()
    revoke = phone.button("Revoke d")
    before = place(revoke)

    revoked.act("revoke")
    paused.act("pause")
    plane.grant(name="c2")
    expect(phone.row("c2")).to_be_attached()
    expect(phone.row("c")).to_contain_text("Paused")
    assert revoke.bounding_box() == before

    first, _ = ask(last, "first"), ask(last, "second")
    phone.go("approvals")
    approve = phone.button("Approve second for d")
    before = place(approve)
    plane.call(f"approvals/{first}/approve", {"reason": "checked with the owner"})
    expect(card(phone, "first")).to_contain_text("Approved")
    assert approve.bounding_box() == before


def assert_still_asks(console, grant):
    """Once the dialog takes input, it has sent nothing, and it then works."""
    expect(console.dialog.get_by_role("button")).to_have_text(["Cancel", "Revoke"])
    expect(console.dialog.get_by_role("button", name="Revoke")).to_be_enabled()
    assert grant.show()["state"] == "active"
    console.confirm("Revoke")
    console.dismiss("Complete")


@pytest.mark.parametrize("control", ["Revoke", "Cancel"])
@pytest.mark.parametrize("device", ["console", "phone"])
def test_a_dialog_ignores_the_rest_of_a_double_press(request, plane, device, control):
    console, grant = request.getfixturevalue(device), plane.grant(name="team")
    press = console.page.touchscreen.tap if device == "phone" else console.page.mouse.click
    console.page.clock.install()
    console.sign_in()
    opener = console.button("Revoke team")
    opener.click()
    beneath = centre(console.dialog.get_by_role("button", name=control))
    console.page.keyboard.press("Escape")
    expect(console.dialog).to_have_count(0)

    # With the page's clock stopped, a busy machine cannot spread the presses out.
    console.stop_the_clock()
    press(*centre(opener))
    for _ in range(3):
        console.page.clock.run_for(300)
        press(*beneath)
    console.page.clock.resume()

    assert_still_asks(console, grant)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_dialog_ignores_enter_that_is_pressed_twice_or_held(console, plane, is_held):
    grant, keyboard = plane.grant(name="team"), console.page.keyboard
    console.page.clock.install()
    console.sign_in()
    console.button("Revoke team").focus()

    console.stop_the_clock()
    for _ in range(3):
        (keyboard.down if is_held else keyboard.press)("Enter")
        console.page.clock.run_for(1000 if is_held else 300)
    keyboard.up("Enter")
    console.page.clock.resume()

    assert_still_asks(console, grant)
