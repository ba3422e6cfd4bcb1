"""Rank agreement the classic way: a collective on every step, and a broadcast of any notice.

Use it as `guard(..., plugins=[Broadcast()])`.
"""

import torch
import torch.distributed as dist

import reprieve


class BroadcastAgreement:
    def __init__(self):
        # A group of its own, so that it works on the CPU beside NCCL.
        self.group = dist.new_group(backend="gloo")
        self.waiting = []  # `request` adds to it from other threads

    def request(self, notice):
        self.waiting.append(notice)

    def reach(self, point):
        # Not only rank 0: a request to save may come to any one rank alone.
        speaker = torch.tensor(dist.get_rank() if self.waiting else -1)
        dist.all_reduce(speaker, dist.ReduceOp.MAX, group=self.group)
        if speaker < 0:
            return None
        box = self.waiting[:1] or [None]
        dist.broadcast_object_list(box, src=int(speaker), group=self.group)
        [notice] = box
        if notice in self.waiting:
            self.waiting.remove(notice)
        return notice

    def close(self):
        pass


class Broadcast:
    @reprieve.hookimpl
    def reprieve_agreement(self, job):
        # None leaves a single process to the built-in agreement.
        return BroadcastAgreement() if job.world_size > 1 else None
