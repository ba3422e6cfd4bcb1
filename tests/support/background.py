"""Jobs that hold a background save at a chosen moment, on any device."""

import sys
import threading
import traceback

import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from harness import finish_saving, wait_for
from reprieve.pytorch.state import staging
from reprieve_torch import guard
from training import digest


def hold(owner, name):
    """Make the save's thread wait before this function, until the returned event is set."""
    original, gate = getattr(owner, name), threading.Event()

    def held(*arguments):
        if threading.current_thread().name == "reprieve-save":
            gate.wait()
        return original(*arguments)

    setattr(owner, name, held)
    return gate


def saved(folder, step):
    """Return the tensors in all files of the checkpoint of `step`, by their stored names."""
    paths = (folder / f"step-{step:08d}").glob("*.safetensors")
    return {k: v for path in paths for k, v in safetensors.torch.load_file(path).items()}


def set_up(device="cpu"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 256)).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())

    def backward():
        optimizer.zero_grad()
        model(torch.randn(8, 256, device=device)).pow(2).mean().backward()

    return getattr(model, "module", model), optimizer, backward


def live_digest(model, optimizer):
    weight = model[0].weight
    values = weight, optimizer.state[weight]["exp_avg"], model[1].running_mean
    # A tensor that NumPy has seen can no longer be made copy-on-write, so the digest gets clones.
    return digest(*(value.clone() for value in values))


def saved_digest(folder, step):
    names = "model/state/0.weight", "optimizer/state/state/0/exp_avg", "model/state/1.running_mean"
    return digest(*map(saved(folder, step).get, names))


def overlapped(directory, closure, device="cpu"):
    """Check that the copy for step 1 may still be running during the next backward pass."""
    gate = hold(staging.StagedCapture, "take")
    model, optimizer, backward = set_up(device)
    order = []

    def allow_the_copy_once_awaited():
        wait_for(lambda: training_thread_is_in("finish"))
        order.append("copy")
        gate.set()

    def forward_and_backward():
        backward()
        order.append("backward")
        threading.Thread(target=allow_the_copy_once_awaited).start()

    with guard(directory, {"model": model, "optimizer": optimizer}, save_every=1) as run:
        backward()
        optimizer.step()
        result, address = live_digest(model, optimizer), model[0].weight.data_ptr()
        run.step()
        if closure:
            optimizer.step(closure=forward_and_backward)
        else:
            forward_and_backward()
            optimizer.step()
        order.append("step")
        run.step()
    assert (order, model[0].weight.data_ptr()) == (["backward", "copy", "step"], address)
    return result


def training_thread_is_in(function):
    frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
    return function in [frame.name for frame in frames]


WRITES = {
    "in place": lambda weight: weight.detach().mul_(2),
    "through .data": lambda weight: weight.data.clamp_(-0.01, 0.01),
    "through NumPy": lambda weight: weight.detach().numpy().fill(3),
    "of the sign": lambda weight: weight.data.neg_(),
    "through a view": lambda weight: weight.data[5:7].zero_(),
    "of the order of columns": lambda weight: weight.data[:, 5:7].copy_(weight.data[:, [6, 5]]),
    "by a collective": lambda weight: dist.all_reduce(weight.data),
}


def writing_before_the_copy(
    directory, how, by_checksums=False, device="cpu", asked=False, **settings
):
    """Write to a weight while the save of step 2 has yet to copy it."""
    gate = hold(staging.StagedCapture, "take")
    model, optimizer, backward = set_up(device)
    if by_checksums:
        staging.is_guarded_by_checksums = lambda tensor: True

    def allow_the_copy_once_awaited():
        wait_for(lambda: training_thread_is_in("hold_training"))
        gate.set()

    if asked:
        threading.Thread(target=allow_the_copy_once_awaited).start()
    results, state = {}, {"model": model, "optimizer": optimizer}
    with guard(directory, state, keep=9, save_every=None if asked else 2, **settings) as run:
        while run.steps < 5:
            backward()
            optimizer.step()
            results[run.steps + 1] = live_digest(model, optimizer)
            run.step(save=asked and run.steps == 1)
            if run.steps == 2:
                WRITES[how](model[0].weight)
                gate.set()
                finish_saving()
    return results
