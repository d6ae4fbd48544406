"""A vLLM whose model computes nothing, so that its API server is all that there is to wait for."""

from concurrent.futures import Future

from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import ModelRunnerOutput

TOKEN = 1000


class Executor(UniProcExecutor):
    """Every prompt must fit in one step."""

    def execute_model(self, scheduler_output, non_block=False):
        ids = list(scheduler_output.num_scheduled_tokens)
        self.output = ModelRunnerOutput(req_ids=ids, sampled_token_ids=[[TOKEN] for _ in ids])
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output, non_block=False):
        future = Future()
        future.set_result(self.output)
        return future if non_block else self.output


def flags_for(streams):
    """For the test model, with one layer and no weights."""
    return [
        '--hf-overrides={"num_hidden_layers": 1}',
        "--load-format=dummy",
        "--distributed-executor-backend=vllm_made_up.Executor",
        f"--max-num-seqs={streams}",
        f"--max-num-batched-tokens={8 * streams}",
    ]
