import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class Platform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        # Any architecture that it knows would bring in Triton or oneDNN.
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """There are none to import."""

    @classmethod
    def pre_register_and_update(cls, parser=None):
        """Nothing can be compiled, and `vllm serve MODEL` should not take most of the memory."""
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
        if parser is not None:
            parser.set_defaults(
                compilation_config={"custom_ops": ["none"]},
                dtype="float32",
                enforce_eager=True,
                kv_cache_memory_bytes=400_000_000,
            )

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Undoes the CPU backend's two departures from how vLLM runs on one GPU."""
        scheduling, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        as_asked = scheduling.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        scheduling.async_scheduling, parallel.distributed_executor_backend = as_asked
        parallel.worker_cls = "vllm_on_cpu.kernels.Worker"
