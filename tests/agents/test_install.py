"""`haltgate hook install` on settings as people keep them, and `doctor` on what it wrote."""

import json

import pytest
import tomllib

OWN_HOOK = {"matcher": "Edit", "hooks": [{"type": "command", "command": "lint é"}]}
CLAUDE = {"zeta": 1, "permissions": {"deny": ["Read(.env)"]}, "hooks": {"PreToolUse": [OWN_HOOK]}}
CODEX = """
# My own.
[[hooks.PreToolUse]]
matcher = "Bash"
hooks = [{ type = "command", command = "lint é" }]
"""
SAVINGS = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
}


def faults(place):
    checks = json.loads(place.haltgate("doctor", "--json").stdout)["checks"]
    assert [it["check"] for it in checks].count("hook") == 2
    return " ".join(it["detail"] for it in checks if not it["ok"])


@pytest.mark.parametrize("saving", SAVINGS)
def test_it_loses_nothing_and_is_safe_to_run_again(place, saving):
    codex = place.settings("codex").read_text() + CODEX
    place.write_settings(
        "claude", SAVINGS[saving](json.dumps(CLAUDE, indent=4, ensure_ascii=False))
    )
    place.write_settings("codex", SAVINGS[saving](codex))
    place.install()
    first = [place.settings(host).read_text() for host in ["claude", "codex"]]
    place.install()
    assert [place.settings(host).read_text() for host in ["claude", "codex"]] == first

    claude = json.loads(first[0])
    assert list(claude) == list(CLAUDE) and claude["permissions"] == CLAUDE["permissions"]
    assert claude["hooks"]["PreToolUse"][0] == OWN_HOOK
    before, after = tomllib.loads(codex), tomllib.loads(first[1])
    assert "# My own." in first[1] and after["model_providers"] == before["model_providers"]
    assert after["hooks"]["PreToolUse"][:1] == before["hooks"]["PreToolUse"]
    assert len(after["hooks"]["state"]) == 2, "it trusted a hook that is not its own"
    assert place.grant.key not in "".join(first)
    assert faults(place) == ""


@pytest.mark.parametrize(
    ("host", "text"),
    [("claude", '{"a": 1,}'), ("claude", '{"hooks": []}'), ("codex", "a = 1\nb = secret-word")],
)
def test_settings_that_cannot_be_read_are_left_alone(place, host, text):
    place.write_settings(host, text)
    done = place.haltgate("hook", "install", host)
    assert done.returncode != 0 and "cannot use this" in done.stderr
    assert "secret-word" not in done.stderr
    assert place.settings(host).read_text() == text


@pytest.mark.parametrize(
    "commands", [["tee log | haltgate hook claude && check"], ["haltgate hook claude", "check"]]
)
def test_a_users_own_use_of_the_hook_is_not_replaced(place, commands):
    own = {"matcher": "*", "hooks": [{"type": "command", "command": it} for it in commands]}
    text = json.dumps({"hooks": {"PreToolUse": [own]}})
    place.write_settings("claude", text)
    assert "a hook of your own" in place.haltgate("hook", "install", "claude").stderr
    assert place.settings("claude").read_text() == text


def test_a_new_file_can_be_read_by_other_users(place, tmp_path):
    file = tmp_path / "managed.json"
    assert place.haltgate("hook", "install", "claude", "--settings", file, umask=0o022).stdout
    assert file.stat().st_mode & 0o777 == 0o644


def test_doctor_finds_each_setting_that_would_let_a_tool_through(place):
    place.write_settings("claude", "")
    assert faults(place).count("is missing") == 2
    place.install()
    for host, right, wrong, fault in [
        ("claude", ": 570", ": 60", "outlast"),
        ("claude", '"block"', '"continue"', "does not block"),
        ("claude", '"*"', '"Bash"', "every tool"),
        ("claude", "{", '{"disableAllHooks": true,', "disableAllHooks"),
        ("codex", 'trusted_hash = "', 'trusted_hash = "0', "does not trust"),
        ("codex", "hooks = true", "hooks = false", "does not trust"),
    ]:
        text = place.settings(host).read_text()
        place.write_settings(host, text.replace(right, wrong, 1))
        assert fault in faults(place)
        place.write_settings(host, text)
