"""A vLLM plugin that gives a CPU server's steps a known cost.

Llama's forward becomes a sleep, which frees the GIL as a wait for a GPU does. GPU_PACE_MS is its
length. With two more numbers, that is a floor under a price for each token, and each thousand
tokens of context add the third. The worker stays in the engine's process, as it does with one GPU,
unless GPU_PACE_ASYNC asks for async scheduling. All the rest of vLLM is real.
"""

import os
import time


def register():
    if "GPU_PACE_MS" not in os.environ:
        return
    import torch
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.platforms.cpu import CpuPlatform

    floor_ms, *prices_ms = map(float, os.environ["GPU_PACE_MS"].split())
    step_s, check_config = floor_ms / 1000, CpuPlatform.check_and_update_config

    def sleeping_forward(model, input_ids, positions, *args, **kwargs):
        time.sleep(step_s)
        return torch.zeros(len(positions), model.config.hidden_size)

    def check_config_as_on_a_gpu(config):
        check_config(config)
        if "GPU_PACE_ASYNC" in os.environ:
            config.scheduler_config.async_scheduling = True
        else:
            config.parallel_config.distributed_executor_backend = "uni"

    LlamaForCausalLM.forward = sleeping_forward
    CpuPlatform.check_and_update_config = staticmethod(check_config_as_on_a_gpu)
    if not prices_ms:
        return
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute = WorkerWrapperBase.execute_model

    def priced_execute(worker, batch, *args, **kwargs):
        nonlocal step_s
        context = sum(batch.scheduled_cached_reqs.num_computed_tokens)
        context += sum(request.num_computed_tokens for request in batch.scheduled_new_reqs)
        tokens_ms = max(floor_ms, prices_ms[0] * batch.total_num_scheduled_tokens)
        step_s = (tokens_ms + prices_ms[1] * context / 1000) / 1000
        return execute(worker, batch, *args, **kwargs)

    WorkerWrapperBase.execute_model = priced_execute
