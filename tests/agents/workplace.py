"""A user's home, a repository and a grant, with the real coding agents on the PATH."""

import json
import os
import subprocess

from harness import HALTGATE, ROOT, TIMEOUT_S, until

STARTER_POLICY = ROOT / "examples" / "coding-agent" / "policy.toml"
SETTINGS = {"claude": ".claude/settings.json", "codex": ".codex/config.toml"}
CODEX_SETTINGS = """\
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = { apps = false, plugins = false, shell_snapshot = false }

[model_providers.scripted]
name = "scripted"
base_url = "URL/v1"
wire_api = "responses"
"""


class Workplace:
    def __init__(self, plane, folder, model):
        self.plane, self.model, self.grant = plane, model, plane.grant()
        self.home, self.repository = folder / "home", folder / "my project"
        self.key_file = folder / "the key"
        self.key_file.write_text(self.grant.key)
        self.repository.mkdir()
        self.running = []
        self.env = {
            "PATH": f"{os.environ['CODING_AGENTS']}/node_modules/.bin:{os.environ['PATH']}",
            "HOME": str(self.home),
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": "unused",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }
        self.write_settings("codex", CODEX_SETTINGS.replace("URL", model.url))
        self.git("init")
        self.commit()
        plane.call("policy", {"text": STARTER_POLICY.read_text()})

    def close(self):
        for agent in self.running:
            agent.terminate()
            agent.wait()

    def settings(self, host):
        return self.home / SETTINGS[host]

    def write_settings(self, host, text):
        self.settings(host).parent.mkdir(parents=True, exist_ok=True)
        self.settings(host).write_bytes(text if isinstance(text, bytes) else text.encode())

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        command = ["git", *identity, *arguments]
        subprocess.run(command, cwd=self.repository, env=self.env, check=True, capture_output=True)

    def commit(self):
        self.git("commit", "--allow-empty", "--message", "More")

    def haltgate(self, *arguments, program=HALTGATE, **options):
        env = self.env | {"HALTGATE_URL": self.plane.url, "HALTGATE_TOKEN_FILE": self.key_file}
        options |= {"cwd": self.repository, "capture_output": True, "timeout": 2 * TIMEOUT_S}
        return subprocess.run([program, *arguments], env=env, text=True, **options)

    def install(self, *options, program=HALTGATE):
        done = self.haltgate("hook", "install", *options, program=program)
        assert done.returncode == 0, done.stderr

    def start(self, host, *commands, trusts_commands=True):
        """Its own rules allow any command, so that only the hook can stop one."""
        self.model.commands = commands
        command = {
            "claude": ["claude", "--print", "Go on.", *["--allowedTools=Bash"] * trusts_commands],
            "codex": ["codex", "exec", "--sandbox", "danger-full-access", "Go on."],
        }[host]
        options = {"cwd": self.repository, "env": self.env, "stdin": subprocess.DEVNULL}
        self.running.append(subprocess.Popen(command, **options))

    def finish(self):
        """What the model was told of each command."""
        assert self.running[-1].wait(2 * TIMEOUT_S) == 0
        assert len(self.model.results) == len(self.model.commands)
        return self.model.results

    def requests(self, state=""):
        return self.plane.call("approvals" + (state and f"?state={state}"))["approvals"]

    def pending(self):
        [request] = until(lambda: self.requests("pending"), "a request")
        return request

    def decide(self, decision, **body):
        self.plane.call(f"approvals/{self.pending()['id']}/{decision}", body)

    def event(self, command, **fields):
        event = {"hook_event_name": "PreToolUse", "session_id": "1", "cwd": str(self.repository)}
        return json.dumps(
            event | {"tool_name": "Bash", "tool_input": {"command": command}} | fields
        )
