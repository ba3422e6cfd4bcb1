"""Rank agreement the classic way: a broadcast from rank 0 on every step.

It costs a collective per step. A stop on another rank is obeyed too, since every rank hears of
it; a save-only notice counts only on rank 0. Use it as `guard(..., plugins=[Broadcast()])`.
"""

import collections

import torch
import torch.distributed as dist

import reprieve


class BroadcastAgreement:
    def __init__(self):
        # A group of its own, so that it works on the CPU beside NCCL.
        self.group = dist.new_group(backend="gloo")
        self.waiting = collections.deque()  # `request` is called from other threads

    def request(self, notice):
        self.waiting.append(notice)

    def reach(self, point):
        flag = torch.tensor([bool(self.waiting)], dtype=torch.uint8)
        dist.broadcast(flag, src=0, group=self.group)
        if not flag.item():
            return None
        notice = [self.waiting.popleft() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(notice, src=0, group=self.group)
        return notice[0]

    def close(self):
        pass


class Broadcast:
    @reprieve.hookimpl
    def reprieve_agreement(self, job):
        # None leaves a single process to the built-in agreement.
        return BroadcastAgreement() if job.world_size > 1 else None
