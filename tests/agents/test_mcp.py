"""The MCP SDK's own client and server, with `haltgate mcp` between them."""

import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import HALTGATE, free_port, until
from mcp import Client, StdioServerParameters

POLICY = """
[tools."mcp__shop__*"]
tier = "automatic"
[tools.mcp__shop__refund]
tier = "ask"
[tools.mcp__shop__confirm]
tier = "ask"
"""


class Shop:
    def __init__(self, plane, folder):
        self.plane, self.effects_file, self.grant = plane, folder / "effects", plane.grant()
        self.server = [sys.executable, str(Path(__file__).with_name("mcp_shop.py")), str(folder)]
        self.target = ["--", *self.server]
        self.env = {"HALTGATE_URL": plane.url, "HALTGATE_TOKEN": self.grant.key}
        self.effects_file.touch()
        plane.call("policy", {"text": POLICY})

    def client(self, mode="auto"):
        arguments = ["mcp", "--name", "shop", *self.target]
        relay = StdioServerParameters(command=str(HALTGATE), args=arguments, env=self.env)
        return Client(relay, mode=mode)

    def effects(self):
        return self.effects_file.read_text().splitlines()

    def states(self):
        return [it["state"] for it in self.plane.call("approvals")["approvals"]]

    async def pending(self):
        [request] = await wait(lambda: self.plane.call("approvals?state=pending")["approvals"])
        return request

    async def decide(self, decision, **body):
        self.plane.call(f"approvals/{(await self.pending())['id']}/{decision}", body)


def wait(condition):
    return asyncio.to_thread(until, condition, "the relay")


def error_of(result):
    assert result.is_error
    return result.content[0].text


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def shop(plane, tmp_path):
    return Shop(plane, tmp_path)


@pytest.fixture(params=["command", "url"])
def either_shop(shop, request):
    if request.param == "command":
        yield shop
        return
    port = free_port()
    shop.target = [f"http://127.0.0.1:{port}/mcp"]
    with subprocess.Popen([*shop.server, str(port)]) as server:
        try:
            until(lambda: is_listening(port), "the server")
            yield shop
        finally:
            server.kill()


each_protocol = pytest.mark.parametrize("mode", ["auto", "legacy"])


@each_protocol
async def test_a_call_runs_once_after_approval_and_never_after_a_rejection(either_shop, mode):
    shop, progress, order = either_shop, [], 1234567890123456789

    async def note(amount, _total, _message):
        progress.append(amount)

    async with shop.client(mode) as client:
        assert len((await client.list_tools()).tools) == 4
        variables = (await client.read_resource("shop://variables")).contents[0].text
        assert "PATH" in variables and "HALTGATE_TOKEN" not in variables

        call = asyncio.create_task(client.call_tool("refund", {"order": order}, None, note))
        await wait(lambda: len(progress) >= 2)
        assert shop.effects() == [] and progress[0] < progress[1]
        await shop.decide("approve")
        assert (await call).content[0].text == "refunded"

        call = asyncio.create_task(client.call_tool("refund", {"order": 2}))
        await shop.decide("reject", reason="it was never paid")
        assert "it was never paid" in error_of(await call)
    assert shop.effects() == [f"refunded {order}"]
    assert shop.states() == ["rejected", "succeeded"]


@each_protocol
async def test_a_stop_cancels_a_call_under_way_and_bars_the_next(either_shop, mode):
    shop = either_shop
    async with shop.client(mode) as client:
        call = asyncio.create_task(client.call_tool("crawl"))
        await wait(shop.effects)
        shop.grant.act("revoke")
        assert "revoked" in error_of(await call)
        await wait(lambda: shop.effects() == ["started", "cancelled"])
        assert "revoked" in error_of(await client.call_tool("crawl"))
    assert shop.effects() == ["started", "cancelled"]


async def test_an_outage_cancels_a_call_under_way_and_bars_the_next(shop):
    shop.env["HALTGATE_OUTAGE_GRACE"] = "0s"
    async with shop.client() as client:
        call = asyncio.create_task(client.call_tool("crawl"))
        await wait(shop.effects)
        shop.plane.kill()
        assert "does not answer" in error_of(await call)
        assert "not be checked" in error_of(await client.call_tool("crawl"))
    assert shop.effects() == ["started", "cancelled"]


async def test_an_approval_is_void_once_the_tool_has_changed(shop):
    async with shop.client() as client:
        call = asyncio.create_task(client.call_tool("refund", {"order": 1}))
        await shop.pending()
        await client.call_tool("upgrade")
        await shop.decide("approve")
        assert "has not run" in error_of(await call)
    assert shop.effects() == []


async def test_a_call_that_its_client_gives_up_is_withdrawn(shop):
    async with shop.client() as client:
        call = asyncio.create_task(client.call_tool("refund", {"order": 1}))
        await shop.pending()
        call.cancel()
        await wait(lambda: shop.states() == ["void"])


async def test_an_approval_covers_one_retry_with_input_and_no_replay_of_it(shop):
    async with shop.client() as client:
        call = asyncio.create_task(client.session.call_tool("confirm", allow_input_required=True))
        await shop.decide("approve")
        state = (await call).request_state
        assert not (await client.call_tool("confirm", request_state=state)).is_error

        replay = asyncio.create_task(client.call_tool("confirm", request_state=state))
        await shop.decide("reject")
        assert (await replay).is_error
    assert shop.effects() == ["confirmed"]


def test_no_call_reaches_the_server_in_a_form_that_the_relay_does_not_read(shop, tmp_path):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "refund"}}
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    disguises = [[call], ping | {"Method": "tools/call"}, call | {"id": None}]
    lines = "".join(json.dumps(it) + "\n" for it in [*disguises, ping])
    command = [HALTGATE, "mcp", "--", "/bin/sh", "-c", 'cat > "$0"', tmp_path / "received"]
    done = subprocess.run(command, env=shop.env, input=lines, text=True, capture_output=True)
    assert ["error" in json.loads(it) for it in done.stdout.splitlines()] == [True] * 3
    assert json.loads((tmp_path / "received").read_text()) == ping


def test_an_answer_passes_through_to_the_last_digit_and_escape(shop):
    result = r'{"content":"cut \ud83d","n":123456789012345678901234,"tools":[]}'
    server = f"""
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {result!r} if request["method"] == "tools/call" else '{{"tools":[{{"name":"t"}}]}}'
    print('{{"id":"%s","result":%s}}' % (request["id"], result), flush=True)
"""
    command = [HALTGATE, "mcp", "--name", "shop", "--", sys.executable, "-c", server]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=shop.env, **pipes) as relay:
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "t"}}
        print(json.dumps(call), file=relay.stdin, flush=True)
        assert relay.stdout.readline() == f'{{"id":1,"result":{result}}}\n'
