"""Set-ups that cannot be gated soundly refuse to start, and say why."""

import copy
import functools
import re
from types import SimpleNamespace

import pytest
from harness import MODEL
from vllm import AsyncEngineArgs
from vllm.entrypoints.cli import launch, run_batch, serve
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.executor.uniproc_executor import ExecutorWithExternalLauncher
from vllm_loop import config
from vllm_server import MIDDLEWARE, SCHEDULER

import haltgate
from haltgate.vllm import _setups
from haltgate.vllm._internals.engine_core import hooks, scheduler
from haltgate.vllm._internals.shared import expected

BOTH = [*MIDDLEWARE, *SCHEDULER]
LAUNCHER = "--distributed-executor-backend=external_launcher"


@functools.cache
def parser():
    """Making it loads vLLM's plugins, as its command does."""
    parser = FlexibleArgumentParser()
    commands = parser.add_subparsers(dest="subparser")
    for module in (serve, run_batch, launch):
        for command in module.cmd_init():
            command.subparser_init(commands)
    return parser


def read(*words):
    return AsyncEngineArgs.from_cli_args(parser().parse_args(words))


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["serve", MODEL, *SCHEDULER], "add `--middleware haltgate.vllm.Middleware`"),
        (["serve", MODEL, *BOTH, "--grpc"], "cannot gate `--grpc`"),
        (["serve", MODEL, *MIDDLEWARE, "--grpc"], "cannot gate `--grpc`"),
        (["serve", MODEL, *BOTH, LAUNCHER], "each rank has a scheduler of its own"),
        (["run-batch", "-i", "in", "-o", "out", *SCHEDULER], "cannot gate `vllm run-batch`"),
        (["launch", "render", MODEL, *MIDDLEWARE], "cannot gate `vllm launch`"),
    ],
)
def test_a_command_that_cannot_be_gated_is_refused(words, why):
    with pytest.raises(haltgate.SetupError, match=re.escape(why)):
        read(*words)


@pytest.mark.parametrize(
    "flags", [BOTH, [*SCHEDULER, "--headless"], [], ["--grpc"], [LAUNCHER]], ids=" ".join
)
def test_a_command_that_is_gated_or_does_not_ask_to_be_is_left_alone(flags):
    assert isinstance(read("serve", MODEL, *flags), AsyncEngineArgs)


def test_a_module_of_vllms_that_has_no_middleware_is_refused_and_a_users_program_is_not(
    monkeypatch,
):
    args = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(SCHEDULER)
    assert AsyncEngineArgs.from_cli_args(args).scheduler_cls == SCHEDULER[1]
    monkeypatch.setattr("__main__.__spec__", SimpleNamespace(name="vllm.entrypoints.grpc_server"))
    with pytest.raises(haltgate.SetupError, match=r"python -m vllm\.entrypoints\.grpc_server"):
        AsyncEngineArgs.from_cli_args(args)


def test_the_rust_front_end_is_refused_by_the_command_and_by_the_engine(gate, monkeypatch):
    engine = config(False, 4)
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    for start in (lambda: read("serve", MODEL, *MIDDLEWARE), lambda: scheduler.gated(gate, engine)):
        with pytest.raises(haltgate.SetupError, match="Rust front end, which runs no middleware"):
            start()


@pytest.mark.parametrize(
    "backend",
    [
        "external_launcher",
        ExecutorWithExternalLauncher,
        "vllm.v1.executor.uniproc_executor.ExecutorWithExternalLauncher",
    ],
)
def test_an_engine_with_a_scheduler_for_each_rank_is_refused(gate, backend):
    engine = copy.deepcopy(config(False, 4))
    engine.parallel_config.distributed_executor_backend = backend
    with pytest.raises(haltgate.SetupError, match="cannot gate `external_launcher`"):
        scheduler.gated(gate, engine)


def test_drafts_from_other_grants_responses_need_caches_to_be_shared(monkeypatch):
    engine = copy.copy(config(False, 4))
    corpus = {"suffix_decoding_max_cached_requests": 9, "suffix_decoding_corpus_tokens": 9}
    engine.speculative_config = SimpleNamespace(method="suffix", **corpus)
    with pytest.raises(haltgate.SetupError, match="suffix decoding"):
        _setups.check_engine(engine)
    with monkeypatch.context() as patch:
        patch.setenv("HALTGATE_SHARE_CACHES", "1")
        _setups.check_engine(engine)
    engine.speculative_config.suffix_decoding_max_cached_requests = 0
    _setups.check_engine(engine)


@pytest.mark.parametrize(
    ("name", "changed", "complaint"),
    [
        ("_preempt_request", None, "has no `_preempt_request`"),
        ("finish_requests", lambda self, ids: [], r"takes \(ids\)"),
        ("schedule", lambda self: None, "does not use"),
    ],
)
def test_a_changed_hook_is_named(monkeypatch, name, changed, complaint):
    if changed is None:
        monkeypatch.delattr(Scheduler, name)
    else:
        monkeypatch.setattr(Scheduler, name, changed)
    with pytest.raises(haltgate.SetupError, match=complaint):
        hooks.check()


def test_a_new_way_for_output_to_leave_the_engine_is_named(monkeypatch):
    class Replies(EngineCoreOutputs):
        packed_logits: bytes = b""

    monkeypatch.setattr(hooks, "EngineCoreOutputs", Replies)
    with pytest.raises(haltgate.SetupError, match="a new field, `packed_logits`"):
        hooks.check()


@pytest.mark.parametrize("version", ["0.35.0", "0.35.2", "0.36.0+cu130", "0.36.1.post1"])
def test_the_window_has_its_patch_releases(monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    expected.check_version()


@pytest.mark.parametrize("version", ["0.34.0", "0.37.0", "0.360.0", "0.36.1rc1.dev7+g1a2b"])
def test_an_untested_version_is_refused_unless_allowed(monkeypatch, version):
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    refusal = rf"vLLM {re.escape(version)}.*Tested versions: 0\.35\.x, 0\.36\.x"
    with pytest.raises(haltgate.SetupError, match=refusal):
        expected.check_version()
    monkeypatch.setenv("HALTGATE_ALLOW_UNTESTED_VLLM", "1")
    expected.check_version()
