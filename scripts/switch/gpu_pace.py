"""bench_server.py's vLLM plugin that gives a CPU server a GPU's pace.

Llama's forward becomes a sleep of GPU_PACE_MS, which frees the GIL as a wait for a GPU does. The
worker stays in the engine's process, as it does with one GPU. All the rest of vLLM is real.
"""

import os
import time


def register():
    if "GPU_PACE_MS" not in os.environ:
        return
    import torch
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.platforms.cpu import CpuPlatform

    step_s, check_config = (
        float(os.environ["GPU_PACE_MS"]) / 1000,
        CpuPlatform.check_and_update_config,
    )

    def sleeping_forward(model, input_ids, positions, *args, **kwargs):
        time.sleep(step_s)
        return torch.zeros(len(positions), model.config.hidden_size)

    def check_config_for_one_process(config):
        check_config(config)
        config.parallel_config.distributed_executor_backend = "uni"

    LlamaForCausalLM.forward = sleeping_forward
    CpuPlatform.check_and_update_config = staticmethod(check_config_for_one_process)
