"""`/v1/openapi.json` and `/metrics`, checked by outside tools against the running server."""

import contextlib
import hashlib
import re
import subprocess

import httpx
import jsonschema
import openapi_spec_validator
from harness import TIMEOUT_S, until

import haltgate


class CheckedCaller:
    """Calls routes by their documented paths, and checks each exchange against the document."""

    def __init__(self, plane):
        self.http = httpx.Client(base_url=plane.url, trust_env=False, timeout=TIMEOUT_S)
        self.token = plane.admin_token
        self.document = self.http.get("/v1/openapi.json").json()
        paths = self.document["paths"]
        self.unvisited = {(method, path) for path in paths for method in paths[path]}

    def __call__(self, method, path, body=None, *, token=None, status=200, query=None, **names):
        path = f"/v1/{path}"
        operation = self.document["paths"][path][method]
        parameters = {it["name"]: it["schema"] for it in operation["parameters"]}
        for name, value in {**names, **(query or {})}.items():
            self.check(value, parameters[name])
        if body is not None:
            self.check(body, operation["requestBody"]["content"]["application/json"]["schema"])

        headers = {"Authorization": f"Bearer {token or self.token}"}
        url = path.format(**names)
        response = self.http.request(method, url, json=body, headers=headers, params=query)

        assert response.status_code == status, response.text
        self.unvisited.discard((method, path))
        described = operation["responses"][str(status) if response.is_success else "default"]
        if schema := described["content"][response.headers["content-type"]].get("schema"):
            self.check(response.json(), schema)
            return response.json()
        return response.content

    def check(self, value, schema):
        jsonschema.validate(value, {**schema, "components": self.document["components"]})


def test_document_is_valid_and_describes_every_exchange(plane, gate):
    call = CheckedCaller(plane)
    openapi_spec_validator.validate(call.document)

    new = {"name": "team", "owner": "ops", "expires": "2h", "labels": {"a": "b"}}
    key = call("post", "grants", new, status=201)["key"]
    call("post", "grants", new, status=409)
    row = {"row": 1, "grant": {"name": "team/a"}}
    call("post", "imports", {"rows": [row]}, status=201)
    call("post", "apply", {"rows": [row]}, query={"dry_run": True})
    call("post", "gates/{gate}/forget", {}, gate="nobody", status=404)
    call("get", "grants", query={"state": "active", "limit": 1})
    call("get", "grants/{name}", name="team/a")
    call("post", "explain", {"key_sha256": hashlib.sha256(key.encode()).hexdigest()})
    call("post", "check-in", {}, token=key)
    call("get", "usage", query={"since": "1d", "by": "team", "every": "hour"})
    call("post", "tokens", {"name": "lead", "role": "approver"}, status=201)

    case = {"name": "c", "expect": "ask", "action": {"tool": "deploy"}}
    call("post", "policy/cases", {"add": [case]})
    call("post", "policy", {"text": "[tools.deploy]\ntier = 'ask'"})
    asks = [{"action": {"tool": "deploy", "arguments": [n], "call_id": n}} for n in "123"]
    first, second, third = (call("post", "approvals", ask, token=key)["id"] for ask in asks)
    call("post", "approvals/{id}/run", {"state": {"step": 1}}, token=key, id=first)
    call("get", "approvals/{id}/run", token=key, id=first)
    call("post", "approvals/{id}/reassign", {"to": "lead"}, id=first)
    call("post", "approvals/{id}/approve", {}, id=first)
    call("post", "approvals/{id}/reject", {"reason": "no"}, id=second)
    call("post", "approvals/{id}/withdraw", {"reason": "no need"}, id=third)
    call("post", "approvals/{id}/claim", asks[0], token=key, id=first)
    call("post", "approvals/{id}/claim", asks[1], token=key, id=second, status=409)
    call("post", "approvals/{id}/outcome", {"succeeded": True}, token=key, id=first)
    call("get", "approvals/{id}", id=first, query={"wait_ms": 1})

    for body in [{"dry_run": True}, {"dry_run": False}]:
        call("post", "fleet/{action}", body, action="pause")
        call("post", "selections/{action}", {**body, "owner": "ops"}, action="pause")
        receipt = call("post", "grants/{name}/{action}", body, name="team", action="revoke")
    call("get", "receipts/{id}", id=str(receipt["id"]))
    call("post", "tokens/{name}/revoke", {}, name="lead")
    for path in ["whoami", "fleet", "gates", "audit", "audit/verify", "tokens", "backup"]:
        call("get", path)
    for path in ["approvals", "approvals/stats", "policy", "policy/cases", "overview", "metrics"]:
        call("get", path)

    assert call.unvisited == set()


def test_metrics_pass_promtool_and_follow_the_fleet(plane, gate):
    grant = plane.grant()
    ask = {"action": {"tool": "deploy", "call_id": "1"}}
    CheckedCaller(plane)("post", "approvals", ask, token=grant.key)
    # A stop counts even if its caller does not wait, and a repeat of it does not.
    admin = haltgate.Client(plane.url, plane.admin_token)
    for wait in (0, None):
        with contextlib.suppress(haltgate.client.Incomplete):
            admin.pause(grant.name, wait=wait, idempotency_key="once")

    def scrape():
        return httpx.get(f"{plane.url}/metrics", trust_env=False, timeout=TIMEOUT_S).text

    text = until(lambda: 'haltgate_gates{state="live"} 1' in (it := scrape()) and it, "a lease")

    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    samples = dict(re.findall(r"^haltgate_(\S+) (\S+)$", text, re.MULTILINE))
    for name in [
        "store_up",
        "grants",
        "approvals_pending",
        "stop_seconds_count",
    ]:
        assert samples[name] == "1", name
    assert samples['writes_total{action="pause"}'] == "2"
    stopped = [samples[f'stop_gates_total{{outcome="{it}"}}'] for it in ("confirmed", "fenced")]
    assert sorted(stopped) == ["0", "1"]
    assert grant.name not in text
