"""Whatever an agent wrote is shown as text, with nothing in it unseen."""

from playwright.sync_api import expect


def markup(field):
    return f"<img src=x onerror=alert(1)><b>{field}</b>&amp"


def expect_text_only(place, *fields):
    for field in fields:
        expect(place).to_contain_text(markup(field))
    expect(place.locator("img, b")).to_have_count(0)


def test_markup_about_a_grant_or_a_gate_stays_text(console, plane):
    import haltgate

    texts = {"owner": markup("owner"), "purpose": markup("purpose")}
    grant = plane.grant(**texts, models=[markup("model")], labels={"note": markup("label")})
    with haltgate.Gate.connect(plane.url, plane.gate_token, timeout=30, name=markup("gate")):
        receipt = grant.act("pause", reason=markup("reason"))
        console.sign_in()
        for place, fields in {
            "grants": ["owner", "purpose"],
            f"grants/{grant.name}": ["owner", "purpose", "model", "label", "reason"],
            "gates": ["gate"],
            "stops": ["reason"],
            f"stops/{receipt['id']}": ["reason", "gate"],
            "audit": ["owner", "reason", "gate"],
        }.items():
            console.go(place)
            expect_text_only(console.main, *fields)


def test_markup_in_an_action_stays_text(console, plane, ask):
    ask(
        plane.grant(),
        markup("tool"),
        arguments={markup("name"): markup("value"), "nested": [{"deep": markup("nested")}]},
        environment={"host": markup("host")},
        effect=markup("effect"),
        call_id=markup("call"),
    )
    console.sign_in("approvals")
    expect_text_only(console.main, "tool", "name", "value", "nested", "host", "effect", "call")

    console.main.get_by_role("button", name="Approve").click()
    expect_text_only(console.dialog, "tool", "name", "value", "nested", "host", "effect")


def test_unseen_characters_are_spelt_out(console, plane, ask):
    command = "cat \u202etxt.exe\u200b\x1b[2K\nrm\u00a0-rf\U000e0041"
    ask(plane.grant(), "shell", arguments={"command": command, "nested": ["a\u2066b"]})
    console.sign_in("approvals")

    expect(console.main.get_by_role("article").get_by_role("code")).to_have_text(
        ["cat U+202Etxt.exeU+200BU+001B[2K↵rmU+00A0-rfU+E0041", "aU+2066b"]
    )
