"""A checkpoint writer that makes one `torch.save` file for each rank.

The core takes care of the commit, the checksums, retention and the fallback to older checkpoints.
Use it as `guard(..., plugins=[TorchFiles()])`.
"""

import torch

import reprieve


class TorchWriter:
    name = "torch.save"

    def write(self, folder, stem, tensors):
        # Without the clone, torch.save would write the whole storage of a small view.
        copies = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
        torch.save(copies, folder / f"{stem}.pt")
        return {f"{stem}.pt": None}  # None asks the core to compute the checksum.

    def read(self, folder, stem, names):
        tensors = torch.load(folder / f"{stem}.pt", weights_only=True)
        return {name: tensors[name] for name in names}


class TorchFiles:
    @reprieve.hookimpl
    def reprieve_checkpoint_writer(self, settings):
        return TorchWriter()
