"""The files that the binary serves, and the policy that comes with them."""

import urllib.request

import pytest
from harness import ROOT
from playwright.sync_api import Error

ASSETS = ROOT / "gate-control/server/src/console/assets"


def test_every_asset_is_in_the_binary_and_needs_no_token(plane):
    files = [path for path in ASSETS.rglob("*") if path.is_file()]
    assert ASSETS / "main.js" in files
    for path in files:
        route = "" if path.name == "index.html" else f"console/{path.relative_to(ASSETS)}"
        with urllib.request.urlopen(f"{plane.url}/{route}") as response:
            assert response.read() == path.read_bytes(), path
            policy = response.headers["Content-Security-Policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
            assert response.headers["X-Content-Type-Options"] == "nosniff"


def test_the_policy_lets_no_string_become_markup(window, plane):
    with window.new_page() as page:
        page.goto(plane.url)
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>bold</b>'")
