"""From a gateway's keys to an enforced server, on real vLLM, with no request harmed on the way."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
from types import SimpleNamespace

from engine_server import Stream, complete, refusal
from harness import HALTGATE, Plane, until
from vllm_server import MIDDLEWARE, SCHEDULER, Server

KNOWN, UNKNOWN = SimpleNamespace(key="sk-from-litellm"), SimpleNamespace(key="sk-forgotten")


def certificate(folder, name):
    """One that signs itself, and its key."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-addext", "basicConstraints=CA:FALSE", "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


def test_import_observe_enforce_widen_and_rotate(tmp_path):
    (cert, key), trusted, token = (
        certificate(tmp_path, "first"),
        tmp_path / "trusted.pem",
        tmp_path / "token",
    )
    shutil.copy(cert, trusted)
    with Plane(
        tmp_path / "data", lease_s=3, options=["--tls-cert", cert, "--tls-key", key]
    ) as plane:
        env = {"HALTGATE_URL": f"https://{plane.address}", "HALTGATE_CA_FILE": str(trusted)}

        def cli(*arguments, status=0):
            admin = os.environ | env | {"HALTGATE_TOKEN": plane.admin_token}
            done = subprocess.run(
                [HALTGATE, *arguments, "--json"], env=admin, capture_output=True, cwd=tmp_path
            )
            assert done.returncode == status, done.stderr
            return json.loads(done.stdout)

        def until_gates(what, test):
            until(lambda: len(gates := cli("gates")["gates"]) == 2 and all(map(test, gates)), what)

        # Import. The team lacks the model that this server runs.
        digest = hashlib.sha256(KNOWN.key.encode()).hexdigest()
        (tmp_path / "keys.csv").write_text(
            f"token,key_alias,team_id,max_budget\n{digest},bot,t1,5\n"
        )
        (tmp_path / "teams.json").write_text(
            '[{"team_id": "t1", "team_alias": "search", "models": ["old"]}]'
        )
        imported = cli("apply", "keys.csv", "--from", "litellm", "--teams", "teams.json")
        assert imported["not_carried_over"] == [{"name": "search/bot", "what": "max_budget = 5"}]

        # Observe, from a start with no control plane.
        token.write_text(cli("token", "create", "trial", "--role", "observer")["key"])
        plane.kill()
        with Server(
            tmp_path / "log", env | {"HALTGATE_TOKEN_FILE": str(token)}, *MIDDLEWARE, *SCHEDULER
        ) as server:

            def status(path):
                return server.request("GET", path).status_code

            assert server.comes_up()
            across_an_outage = Stream(server, KNOWN, max_tokens=60).flowing()
            plane.start()
            until_gates("the observers", lambda gate: gate["observes"] and gate["state"] == "live")
            used = complete(server, KNOWN).usage.total_tokens
            complete(server, UNKNOWN)
            until(lambda: cli("grant", "show", "search")["spent"] >= used, "its usage")

            def would_refuse():
                return {
                    (it["reason"], it["grant"])
                    for gate in cli("gates")["gates"]
                    for it in gate["would_refuse"]
                }

            until(
                lambda: would_refuse() >= {("out_of_scope", "search/bot"), ("unknown_key", None)},
                "its counts",
            )
            assert cli("pause", "search", status=3)["observers"] == 2
            plane.kill()
            until(
                lambda: not any(server.gate_metric("lease_remaining_seconds").values()),
                "the outage",
            )
            assert complete(server, KNOWN).choices[0].finish_reason == "length"
            assert status("/readyz") == 200
            assert (len(across_an_outage.ended().tokens), across_an_outage.error) == (60, None)
            assert "enforces nothing" in server.log.read_text()
            plane.start()
            cli("resume", "search")

            # Enforce.
            token.write_text(plane.gate_token)
            until_gates(
                "enforcement", lambda gate: not gate["observes"] and gate["state"] == "live"
            )
            assert refusal(lambda: complete(server, UNKNOWN))[1] == "unknown_key"
            assert refusal(lambda: complete(server, KNOWN))[1] == "out_of_scope"

            # Add the model, with no key changed.
            cli("grant", "edit", "search", "--model", "old", "--model", "m")
            stream = Stream(server, KNOWN).flowing()
            lapses = server.gate_metric("lapses_total")

            # Rotate the certificate, and then the token, which takes a new connection.
            next_cert, next_key = certificate(tmp_path, "second")
            trusted.write_text(cert.read_text() + next_cert.read_text())
            shutil.copy(next_cert, cert)
            shutil.copy(next_key, key)
            plane.process.send_signal(signal.SIGHUP)
            shutil.copy(next_cert, trusted)
            whoami = [HALTGATE, "whoami"], os.environ | env | {"HALTGATE_TOKEN": plane.admin_token}
            until(
                lambda: (
                    not subprocess.run(whoami[0], env=whoami[1], capture_output=True).returncode
                ),
                "the certificate",
            )
            token.write_text(cli("token", "create", "next", "--role", "gate")["key"])
            until_gates("the new token", lambda gate: gate["token"] == "next")
            cli("token", "revoke", "gate")
            stream.flowing()
            assert server.gate_metric("lapses_total") == lapses

            # Taking the model away is a stop, and an outage now fails readiness alone.
            assert cli("grant", "edit", "search", "--model", "old")["complete"]
            stream.assert_refused("out_of_scope")
            assert status("/readyz") == 200
            plane.kill()
            until(lambda: status("/readyz") == 503, "the server to be unready")
            assert [status(path) for path in ("/health", "/health_generate", "/load")] == [200] * 3
            until(lambda: "refuses every request" in server.log.read_text(), "the cause in the log")
