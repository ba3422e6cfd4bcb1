"""A checkpoint writer: one `torch.save` file per rank.

Commit, checksums, retention and fallback come from the core.
Use it as `guard(..., plugins=[TorchFiles()])`.
"""

import torch

import reprieve


class TorchWriter:
    name = "torch.save"

    def write(self, folder, stem, tensors):
        # Cloned, or a small view would bring the whole of its storage along.
        torch.save({name: t.cpu().clone() for name, t in tensors.items()}, folder / f"{stem}.pt")
        return {f"{stem}.pt": None}

    def read(self, folder, stem, names):
        tensors = torch.load(folder / f"{stem}.pt", weights_only=True)
        return {name: tensors[name] for name in names}


class TorchFiles:
    @reprieve.hookimpl
    def reprieve_checkpoint_writer(self, settings):
        return TorchWriter()
