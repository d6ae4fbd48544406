"""Installs libhaltgate, and works the control plane for the programs that link it."""

import json
import os
import signal
import subprocess

import pytest
from harness import ROOT, Plane


@pytest.fixture(scope="session")
def install():
    def install(*settings):
        command = ["make", "-C", ROOT / "gate-ffi", "install", "PROFILE=dev", *settings]
        subprocess.run(command, check=True)

    return install


@pytest.fixture(scope="session")
def prefix(install, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    install(f"PREFIX={prefix}")
    return prefix


@pytest.fixture(scope="session")
def flags(prefix):
    """What pkg-config says that a program needs for this package."""

    def flags(package):
        env = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
        command = ["pkg-config", "--cflags", "--libs", package]
        given = subprocess.check_output(command, env=env, text=True).split()
        return [*given, f"-Wl,-rpath,{prefix}/lib"]

    return flags


@pytest.fixture
def plane(request, tmp_path):
    """Valgrind on a busy machine can stall for seconds, so only outages get a short lease."""
    with Plane(tmp_path / "data", lease_s=4 if "outage" in request.node.name else 60) as plane:
        yield plane


@pytest.fixture
def serve(plane):
    """Runs a program, answers what it asks (see support.h), and expects it to succeed."""
    grants = {}

    def answer(verb, argument):
        match verb:
            case "grant":
                grant = plane.grant(**json.loads(argument))
                grants[grant.key] = grant
                return grant.key
            case "spent":
                return grants[argument].spent()
            case "kill":
                plane.kill()
            case "start":
                plane.start()
            case "freeze":
                plane.process.send_signal(signal.SIGSTOP)
                os.waitpid(plane.process.pid, os.WUNTRACED)
            case _:
                grants[argument].act(verb)
        return "done"

    def serve(*command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | plane.gate_env, **pipes) as program:
            try:
                for line in program.stdout:
                    verb, _, argument = line.rstrip("\n").partition(" ")
                    print(answer(verb, argument), file=program.stdin, flush=True)
                assert program.wait() == 0
            finally:
                program.kill()

    return serve
