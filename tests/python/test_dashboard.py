"""Real Prometheus evaluates each query of the Grafana dashboard, against a running fleet."""

import contextlib
import http.server
import json
import math
import subprocess
import threading

import httpx
from harness import ROOT, Plane, free_port, until

import haltgate

PANELS = json.loads((ROOT / "deploy/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


@contextlib.contextmanager
def exporting(gate):
    """As an engine does. Yields the address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            self.wfile.write(gate.metrics().encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def prometheus(folder, plane, engines):
    """Yields a function that gives a query's series."""
    viewer = plane.call("tokens", {"name": "prometheus", "role": "viewer"})["key"]
    teams = {"metrics_path": "/v1/metrics", "authorization": {"credentials": viewer}}
    jobs = [
        ("plane", [plane.address], {}),
        ("teams", [plane.address], teams),
        ("engines", engines, {}),
    ]
    jobs = [
        {"job_name": name, "static_configs": [{"targets": targets}], **more}
        for name, targets, more in jobs
    ]
    config = folder / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "300ms"}, "scrape_configs": jobs}))
    address = f"127.0.0.1:{free_port()}"
    options = [
        f"--config.file={config}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address={address}",
    ]

    def evaluate(query):
        with contextlib.suppress(httpx.TransportError):
            query = query.replace("$__rate_interval", "1m")
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
            assert answer.status_code in (200, 503), answer.text
            series = answer.json()["data"]["result"] if answer.is_success else []
            return [it for it in series if not math.isnan(float(it["value"][1]))]

    with subprocess.Popen(["prometheus", *options], stderr=subprocess.DEVNULL) as server:
        try:
            yield evaluate
        finally:
            server.kill()


def test_every_query_has_an_answer(tmp_path):
    with Plane(tmp_path / "data") as plane, contextlib.ExitStack() as stack:
        team = plane.grant(name="search", budget=1_000_000)
        agent, idle = plane.grant(name="search/agent"), plane.grant()
        tokens = [
            plane.gate_token,
            plane.call("tokens", {"name": "trial", "role": "observer"})["key"],
        ]
        gates = [stack.enter_context(haltgate.Gate.connect(plane.url, it)) for it in tokens]
        engines = [stack.enter_context(exporting(gate)) for gate in gates]
        evaluate = stack.enter_context(prometheus(tmp_path, plane, engines))
        permit = gates[0].admit(agent.key)

        def work_and_evaluate(query):
            permit.spend(1)
            plane.call(f"grants/{idle.name}/pause", {})
            for gate in gates:
                with contextlib.suppress(haltgate.Denied):
                    gate.admit("no key").close()
            return evaluate(query)

        answers = {
            query: until(lambda query=query: work_and_evaluate(query), query) for query in QUERIES
        }

        (by_team,) = (query for query in answers if "team_tokens_total" in query)

        def spenders():
            return [
                it["metric"]["team"]
                for it in work_and_evaluate(by_team)
                if float(it["value"][1]) > 0
            ]

        assert until(spenders, "a team's usage") == [team.name]
