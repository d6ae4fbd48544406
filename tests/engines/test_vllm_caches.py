"""No cache of vLLM's answers one tree with what another has put there."""

import functools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from harness import MODEL, until
from vllm import EngineArgs, SamplingParams
from vllm.multimodal.media.connector import MediaConnector
from vllm.renderers import renderer_from_config
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

import haltgate
from haltgate._kit.calls import Call, in_call
from haltgate._kit.salts import salted_for_prompt
from haltgate.vllm._internals.engine_core import grammars
from haltgate.vllm._internals.front_end import caches, requests

SCHEMA = json.dumps({"type": "object", "properties": {"secret_plan": {"type": "string"}}})


@pytest.fixture
def calls(plane, gate):
    """Of a root grant, of its child, and of another root."""
    root = plane.grant()
    grants = root, plane.grant(parent=root.name), plane.grant()
    return [Call(gate.admit(grant.key)) for grant in grants]


@functools.cache
def config(model, **options):
    return EngineArgs(model=model, enforce_eager=True, **options).create_engine_config()


def test_no_salt_of_a_clients_gives_it_another_trees(calls):
    victim, _, client = (call.salt for call in calls)
    victims = {salted_for_prompt(victim, own) for own in (None, "a")}
    guesses = [None, "a", victim, *victims, "\ud800", "x" * 128]
    for salt in (client, ""):
        reached = [salted_for_prompt(salt, guess) for guess in guesses]
        assert victims.isdisjoint(reached)
        assert max(len(each or "") for each in reached) <= 128


def test_with_sharing_on_a_clients_salt_stays_as_it_is(plane, gate, monkeypatch):
    monkeypatch.setenv("HALTGATE_SHARE_CACHES", "1")
    salt = Call(gate.admit(plane.grant().key)).salt
    assert [salted_for_prompt(salt, own) for own in (None, "mine")] == [None, "mine"]


def test_a_mistyped_setting_for_sharing_is_refused(plane, gate, monkeypatch):
    monkeypatch.setenv("HALTGATE_SHARE_CACHES", "yes")
    with pytest.raises(haltgate.SetupError, match="HALTGATE_SHARE_CACHES must be 0 or 1"):
        Call(gate.admit(plane.grant().key))


@pytest.mark.parametrize("name", [None, "chosen-by-the-client"])
async def test_media_is_cached_by_tree_under_its_content_or_its_name(calls, name):
    whisper = config("openai/whisper-tiny", max_num_batched_tokens=2048)
    # As for a model that takes images. With no cache at all, vLLM would hash nothing.
    whisper.cache_config.enable_prefix_caching = True
    renderer = renderer_from_config(whisper)
    processor = InputProcessor(whisper, renderer)
    requests.hook()
    caches.separate_media(renderer)
    audio = {"prompt": "", "multi_modal_data": {"audio": (np.ones(1600, np.float32), 16_000)}}
    audio |= {"multi_modal_uuids": {"audio": [name]}} if name else {}
    prompt = {"encoder_prompt": audio, "decoder_prompt": "<|startoftranscript|>"}

    async def keys(call):
        with in_call(call):
            tasks = ("generate", "transcription")
            request = await processor.process_inputs_async("a", prompt, SamplingParams(), tasks)
            processor.assign_request_id(request)
        (feature,) = request.mm_features
        return {feature.mm_hash, feature.identifier, request.cache_salt}

    root, child, other = [await keys(call) for call in calls]
    assert root == child
    assert root.isdisjoint(other)


async def test_a_client_can_name_only_its_own_trees_media(calls):
    async def serve_tokens(request):
        return request.features.mm_hashes["image"][0]

    async def looked_up(call, key):
        with in_call(call):
            features = SimpleNamespace(mm_hashes={"image": [key]})
            return await serving.serve_tokens(SimpleNamespace(features=features))

    serving = SimpleNamespace(serve_tokens=serve_tokens)
    caches.separate_named_media(serving)
    root, child, other = calls
    key = await looked_up(root, "content:1")
    assert await looked_up(child, key) == key
    assert key not in [await looked_up(other, guess) for guess in (key, "content:1")]


def test_downloads_are_cached_by_tree(calls, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_CACHE", str(tmp_path / "media"))
    caches.separate_media(renderer_from_config(config(MODEL)))
    connector, url = MediaConnector(), "http://127.0.0.1/plan.png"

    def in_its_thread(call, *task):
        with in_call(call):
            return caches.connector.global_thread_pool.submit(*task).result()

    in_its_thread(calls[0], connector._put_cached_bytes, url, b"plan")
    found = [in_its_thread(call, connector._get_cached_bytes, url) for call in calls]
    assert found == [b"plan", b"plan", None]


@pytest.fixture
def compile_for():
    """Compiles `SCHEMA` as the engine does, and returns the backend that did it."""
    manager, used = StructuredOutputManager(config(MODEL)), []
    create = manager._create_grammar

    def note_and_create(request, backend):
        used.append(backend)
        return create(request, backend)

    manager._create_grammar = note_and_create
    grammars.separate(manager)

    def compile_(call, backend, schema=SCHEMA):
        outputs = StructuredOutputsParams(json=schema)
        outputs._backend = backend
        params = SamplingParams(structured_outputs=outputs)
        salt = salted_for_prompt(call.salt, None)
        request = Request("a", [1], params, None, cache_salt=salt)
        manager.grammar_init(request)
        grammar = until(lambda: request.structured_output_request.grammar, "a grammar")
        assert not isinstance(grammar, Exception)
        return used[-1]

    return compile_


def test_xgrammar_compiles_a_schema_once_for_each_tree(calls, compile_for):
    root, child, other = calls
    with_schema = compile_for(root, "xgrammar").compiler.get_cache_size_bytes()
    small = '{"type": "null"}'
    assert compile_for(other, "xgrammar", small).compiler.get_cache_size_bytes() < with_schema
    assert compile_for(child, "xgrammar", small).compiler.get_cache_size_bytes() > with_schema


def test_outlines_compiles_a_schema_once_for_each_tree(calls, compile_for):
    assert [len(compile_for(call, "outlines").cache) for call in calls] == [1, 1, 2]


def test_the_least_recently_used_trees_grammars_make_room(calls, monkeypatch, request):
    monkeypatch.setattr(grammars, "MAX_TREES", 1)
    compile_for = request.getfixturevalue("compile_for")
    root, _, other = calls
    first = compile_for(root, "xgrammar")
    assert compile_for(root, "xgrammar") is first
    compile_for(other, "xgrammar")
    assert compile_for(root, "xgrammar") is not first
