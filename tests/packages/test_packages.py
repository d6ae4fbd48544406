"""Installs each package as the manual says, outside the checkout, and stops a stream with it.

The builds share the target folder's dependencies, but never our own crates.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import harness
import pytest
from harness import ROOT, TARGET, TIMEOUT_S, Plane, free_port

PROFILE = os.environ.get("PACKAGE_PROFILE", "dev")
ENV = {name: value for name, value in os.environ.items() if not name.startswith("HALTGATE_")} | {
    "CARGO_TARGET_DIR": str(TARGET),
    "MATURIN_PEP517_ARGS": f"--profile {PROFILE}",
}

# A release build on two cores outlasts the usual limit.
pytestmark = pytest.mark.timeout(3600)


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, env=ENV, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, listed.split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-c", "user.name=tests", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "-m", "Snapshot"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def command(repository, tmp_path_factory):
    root = tmp_path_factory.mktemp("cargo")
    options = ["--locked", "--profile", PROFILE, "--root", root]
    run("cargo", "install", *options, "--git", repository.as_uri(), "gate-control", cwd=root)
    return root / "bin/haltgate"


def wheels(repository, out):
    # Zig would build every dependency again, so only a release is linked for an old glibc.
    options = (
        [] if PROFILE == "release" else [f"DIST_OPTIONS=--profile {PROFILE} --compatibility linux"]
    )
    tools = Path(sys.executable).parent.parent
    run(
        "make",
        "dist",
        f"DIST={out}",
        f"VENV={tools}",
        f"--old-file={tools}/tools",
        *options,
        cwd=repository,
    )
    return [*out.glob("haltgate-*-cp310-abi3-*.whl"), *out.glob("haltgate_cli-*-py3-none-*.whl")]


def source_distribution(repository, out):
    maturin = Path(sys.executable).with_name("maturin")
    run(maturin, "sdist", "--manifest-path", "gate-python/Cargo.toml", "--out", out, cwd=repository)
    (built,) = out.glob("haltgate-*.tar.gz")
    return [built]


def git_url(repository, _out):
    return [f"git+{repository.as_uri()}#subdirectory=gate-python"]


@pytest.mark.parametrize(
    "package",
    [wheels, *(pytest.param(it, marks=pytest.mark.slow) for it in (source_distribution, git_url))],
)
def test_the_installed_command_stops_a_stream_of_the_installed_package(
    repository, request, monkeypatch, tmp_path, package
):
    # Cargo goes by dates, so it would take an earlier build for that of a source distribution.
    ours = ["-p", "gate-protocol", "-p", "gate-core", "-p", "gate-control", "-p", "gate-python"]
    run("cargo", "clean", "--profile", PROFILE, *ours, cwd=ROOT)
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    packages = package(repository, tmp_path / "dist")
    env = ENV | {"PATH": str(venv / "bin")} if package is wheels else ENV
    subprocess.run(
        [venv / "bin/pip", "install", "--quiet", *packages], cwd=tmp_path, env=env, check=True
    )
    command = venv / "bin/haltgate" if package is wheels else request.getfixturevalue("command")
    monkeypatch.setattr(harness, "HALTGATE", command)
    plane = Plane(tmp_path / "data", lease_s=30)
    request.addfinalizer(plane.kill)
    if package is wheels:
        on_etcd = [
            command,
            "serve",
            "--data",
            tmp_path / "replica",
            "--etcd",
            f"http://127.0.0.1:{free_port()}",
        ]
        assert (
            "--features etcd"
            not in subprocess.run(on_etcd, env=env, capture_output=True, text=True).stderr
        )

    env = env | {"HALTGATE_URL": plane.url, "HALTGATE_TOKEN": plane.admin_token}
    script = [venv / "bin/python", "-I", Path(__file__).with_name("stream.py")]
    with subprocess.Popen(script, cwd=tmp_path, env=env, stdout=subprocess.PIPE) as stream:
        try:
            assert stream.stdout.readline() == b"flowing\n"
            revoked = subprocess.check_output([command, "revoke", "agent", "--json"], env=env)
            revoked_ns = time.monotonic_ns()
            end = json.loads(stream.communicate(timeout=TIMEOUT_S)[0])
        finally:
            stream.kill()

    assert [gate["outcome"] for gate in json.loads(revoked)["gates"]] == ["confirmed"]
    assert end["reason"] == "revoked"
    assert end["allowed_ns"] < revoked_ns
    installed = Path(end["from"]).parent
    assert installed.is_relative_to(venv)
    assert {"py.typed", "_native.pyi"} <= {path.name for path in installed.iterdir()}
    (licence,) = installed.parent.glob("haltgate-*.dist-info/licenses/LICENSE")
    assert licence.read_text() == (ROOT / "LICENSE").read_text()


LAYERS = [f"gate-control-{it.parent.name}" for it in ROOT.glob("gate-control/*/Cargo.toml")]


@pytest.mark.parametrize(
    "crate", ["gate-protocol", "gate-core", "gate-control", "gate-ffi", *sorted(LAYERS)]
)
def test_a_crate_carries_the_licence(repository, crate):
    listed = run("cargo", "package", "--locked", "--list", "-p", crate, cwd=repository)
    assert "LICENSE" in listed.splitlines()
