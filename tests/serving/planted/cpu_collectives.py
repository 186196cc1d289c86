"""The two collectives that data-parallel experts need, which vLLM has only for GPUs."""

import torch
import torch.distributed as dist


def all_gatherv(self, tensors, dim=0, sizes=None):
    if isinstance(tensors, list):
        return [all_gatherv(self, each, dim, sizes) for each in tensors]
    sizes = sizes or [len(tensors)] * self.world_size
    parts = [tensors.new_empty(size, *tensors.shape[1:]) for size in sizes]
    parts[self.rank_in_group].copy_(tensors)
    for rank, part in zip(self.ranks, parts, strict=True):
        dist.broadcast(part, rank, self.cpu_group)
    return torch.cat(parts)


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    dist.all_reduce(tensor, group=self.cpu_group)
    return tensor.split(sizes or len(tensor) // self.world_size)[self.rank_in_group]


def register():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
