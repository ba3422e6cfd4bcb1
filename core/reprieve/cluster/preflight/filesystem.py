"""Whether a folder outlives the attempt, judged by the filesystem that it is on."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import attrs

from reprieve.event import Finding

MOUNTS = Path("/proc/self/mountinfo")

_IN_MEMORY = ("tmpfs", "ramfs")
_LAYERS = ("overlay", "aufs", "fuse.fuse-overlayfs", "fuse-overlayfs")
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
# Where clusters and cloud images put disks that go with the node.
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm", "/mnt/resource", "/mnt/localssd", "/opt/dlami/nvme")
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "PBS_JOBFS", "LOCAL_SCRATCH", "TMPDIR")
_SUBMIT_HOST = ("SLURM_SUBMIT_HOST", "LSB_SUB_HOST", "PBS_O_HOST")
_REMEDY = "use a filesystem that all nodes share, a persistent volume or an object store"


@attrs.frozen(kw_only=True)
class Mount:
    kind: str = ""
    root: str = ""  # what is mounted, as a path in its own filesystem


def mount_of(path: Path) -> Mount:
    real, best, found = Path(os.path.realpath(path)), -1, Mount()
    with contextlib.suppress(OSError, IndexError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            before, _, after = line.partition(" - ")
            root, point = before.split()[3:5]
            place = Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point))
            # Of two mounts at one place, the later hides the earlier.
            if real.is_relative_to(place) and len(place.parts) >= best:
                best, found = len(place.parts), Mount(kind=after.split()[0], root=root)
    return found


def is_scratch(path: Path, environ: Mapping[str, str]) -> bool:
    named = (environ.get(name, "").rstrip("/") for name in _SCRATCH_VARIABLES)
    return any(path.is_relative_to(top) for top in (*_SCRATCH, *filter(None, named)))


def moves_between_nodes(environ: Mapping[str, str]) -> bool:
    """Whether this is a batch job away from where it was submitted, so not on a lone machine."""
    here = socket.gethostname().partition(".")[0]
    return any(environ.get(name, here).partition(".")[0] != here for name in _SUBMIT_HOST)


def check(path: Path, environ: Mapping[str, str]) -> list[Finding]:
    mount = mount_of(path)
    where = None
    if mount.kind in _IN_MEMORY:
        where = "in this node's memory"
    elif mount.kind in _LAYERS:
        where = "on the container's own layer, which goes with the container"
    elif "kubernetes.io~empty-dir" in mount.root:
        where = "in an emptyDir, which goes with the pod"
    elif mount.kind in _LOCAL and "kubernetes.io~" not in mount.root:
        if is_scratch(Path(os.path.realpath(path)), environ):
            where = "on scratch space, which is this node's alone and gets wiped"
        elif moves_between_nodes(environ):
            where = f"on this node's own disk ({mount.kind}), and the next attempt may get another"
    return [Finding("storage", f"{path} is {where}", _REMEDY)] if where else []
