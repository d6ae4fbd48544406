"""Runs the llama.cpp example, and keeps the record that it writes."""

import json
import os
import subprocess

# A greedy model goes on with this for as long as it is let.
COUNTING = "1, 2, 3, 4, 5,"


def prompt_of(tokens):
    """Each word is one token."""
    return "one" + " two one" * ((tokens - 1) // 2) + " two" * ((tokens - 1) % 2)


class Program:
    def __init__(self, command, env):
        # With the smallest pipe, the program is never more than about 50 events ahead of a test.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pipesize": 4096}
        self.process = subprocess.Popen(command, env=os.environ | env, bufsize=0, **pipes)
        self.streams = []

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        with self.process:
            try:
                if not failure:
                    assert self.process.communicate() == (b"", None), "events after the end"
                    assert self.process.returncode == 0
            finally:
                self.process.kill()

    def send(self, line):
        unsent = memoryview(line + b"\n")
        while unsent:
            unsent = unsent[self.process.stdin.write(unsent) :]
        self.streams.append(Stream(self))
        return self.streams[-1]

    def request(self, key, prompt=COUNTING, max_tokens=1_000_000):
        return self.send(
            json.dumps({"key": key, "prompt": prompt, "max_tokens": max_tokens}).encode()
        )

    def read(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended with {self.process.wait()}"
        event = json.loads(line)
        stream = self.streams[event["request"]]
        assert not stream.ended, f"{event} follows the end"
        stream.record.append(event)


class Stream:
    """One request's events."""

    def __init__(self, program):
        self.program, self.record = program, []

    @property
    def ended(self):
        return bool(self.events("end") or self.events("refused"))

    @property
    def text(self):
        return "".join(token["text"] for token in self.events("token"))

    @property
    def tokens(self):
        return len(self.events("token"))

    @property
    def prompt_tokens(self):
        return self.wait("admitted")["prompt_tokens"]

    def events(self, kind):
        return [event for event in self.record if event["event"] == kind]

    def wait(self, kind, count=1):
        """Reads on until there are that many events of this kind, and returns the last of them."""
        while len(self.events(kind)) < count:
            assert not self.ended, f"no {kind} before {self.record[-1]}"
            self.program.read()
        return self.events(kind)[count - 1]

    def checked_between(self, start_ns, end_ns=float("inf")):
        """The tokens that were let out by a check that began in this time."""
        return [token for token in self.events("token") if start_ns < token["checked_ns"] < end_ns]
