"""What the front end relies on in vLLM. A hook for one feature is checked where it is set."""

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.engine.output_processor import OutputProcessor

from haltgate.vllm._internals.shared.expected import require, require_hook


def check() -> None:
    require_hook(InputProcessor, "assign_request_id", "request")
    require_hook(LLMEngine, "add_request", uses=["assign_request_id"])
    require_hook(OutputProcessor, "process_outputs", "engine_core_outputs")
    require_hook(LLMEngine, "step", uses=["process_outputs"])
    require_hook(AsyncLLM, "add_request", uses=["assign_request_id", "RequestOutputCollector"])
    require_hook(AsyncLLM, "generate", uses=["get_nowait", "get"])
    require(EngineCoreRequest, "cache_salt", "mm_features", "trace_headers")
