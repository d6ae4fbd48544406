"""Starts the one streaming server bare, gated, behind nginx and behind LiteLLM, on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from harness import Plane, free_port, until
from streaming_load import with_children

HERE = Path(__file__).parent
#: Without these it fetches from, or reports to, other hosts.
LITELLM_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
}


class Key(NamedTuple):
    secret: str
    revoke: Callable[[], object]


class Setup(NamedTuple):
    port: int
    #: All that work for a request, the server's too.
    process_ids: list[int]
    new_key: Callable[[], Key]


@contextlib.contextmanager
def all_setups(folder: Path, litellm: str) -> Iterator[dict[str, Setup]]:
    with contextlib.ExitStack() as stack:

        def start(port: int, command: list[str], env: Mapping[str, str]) -> list[int]:
            log = folder / f"{port}.log"
            with log.open("w") as output:
                process = subprocess.Popen(
                    command, cwd=folder, env=os.environ | env, stdout=output, stderr=output
                )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            until(lambda: process.poll() is not None or _listens(port), f"{command[0]} to listen")
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            return with_children(process.pid)

        def file_key() -> Key:
            file = folder / uuid.uuid4().hex
            file.touch()
            return Key(file.name, file.unlink)

        def grant_key() -> Key:
            grant = plane.grant()
            return Key(grant.key, lambda: grant.act("revoke"))

        plane = stack.enter_context(Plane(folder / "data", lease_s=0.5))
        bare, gated, nginx, proxy = (free_port() for _ in range(4))
        server = start(bare, _uvicorn("bare", bare), {})
        ours = [plane.process.pid, *start(gated, _uvicorn("gated", gated), plane.gate_env)]
        fastest = start(nginx, _nginx(folder, nginx, bare), {})
        usual = start(
            proxy, _litellm(litellm, folder, proxy, bare), LITELLM_OFFLINE | _keys(folder)
        )
        yield {
            "ungated": Setup(bare, server, file_key),
            "Haltgate": Setup(gated, ours, grant_key),
            "nginx": Setup(nginx, server + fastest, file_key),
            "LiteLLM": Setup(proxy, server + usual, file_key),
        }


def _uvicorn(app: str, port: int) -> list[str]:
    options = [f"--app-dir={HERE}", f"--port={port}", "--lifespan=off", "--log-level=warning"]
    return [sys.executable, "-m", "uvicorn", f"token_server:{app}", *options]


def _nginx(folder: Path, port: int, upstream: int) -> list[str]:
    config = (HERE / "nginx.conf").read_text().replace("KEYS", str(folder))
    config = config.replace("OWN_PORT", str(port)).replace("UPSTREAM_PORT", str(upstream))
    (folder / "nginx.conf").write_text(config)
    return ["nginx", "-p", str(folder), "-c", "nginx.conf"]


def _litellm(program: str, folder: Path, port: int, upstream: int) -> list[str]:
    target = {"model": "openai/m", "api_base": f"http://127.0.0.1:{upstream}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "m", "litellm_params": target}],
        "general_settings": {"custom_auth": "litellm_keys.authenticate"},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    shutil.copy(HERE / "litellm_keys.py", folder)
    return [program, "--config=litellm.yaml", "--host=127.0.0.1", f"--port={port}"]


def _keys(folder: Path) -> dict[str, str]:
    return {"KEYS": str(folder), "LITELLM_MASTER_KEY": f"sk-{uuid.uuid4().hex}"}


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
