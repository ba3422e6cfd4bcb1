"""An agreement of the classic kind: an all-reduce at every step, and a broadcast of any notice.

Use it as `guard(..., plugins=[Broadcast()])`.
"""

import torch
import torch.distributed as dist

import reprieve


class BroadcastAgreement:
    def __init__(self):
        # A gloo group lets the agreement use CPU tensors, even if training uses NCCL.
        self.group = dist.new_group(backend="gloo")
        self.pending = []  # `request` appends to this list from other threads.

    def request(self, notice):
        self.pending.append(notice)

    def reach(self, point):
        # Any one rank may be the only one with a notice. The highest rank that has one sends it.
        sender = torch.tensor(dist.get_rank() if self.pending else -1)
        dist.all_reduce(sender, dist.ReduceOp.MAX, group=self.group)
        if sender < 0:
            return None
        message = [self.pending[0] if self.pending else None]
        dist.broadcast_object_list(message, src=int(sender), group=self.group)
        [notice] = message
        if notice in self.pending:
            self.pending.remove(notice)
        return notice

    def close(self):
        pass


class Broadcast:
    @reprieve.hookimpl
    def reprieve_agreement(self, job):
        # For a single process, returning None selects the built-in agreement.
        return BroadcastAgreement() if job.world_size > 1 else None
