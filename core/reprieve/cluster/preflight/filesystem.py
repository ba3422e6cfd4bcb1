"""Checks that a run folder outlives the attempt, judging by the filesystem that it is on."""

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

# These three list types of filesystem.
_IN_MEMORY = ("tmpfs", "ramfs")
_CONTAINER_LAYERS = ("overlay", "aufs", "fuse.fuse-overlayfs", "fuse-overlayfs")
_LOCAL_DISKS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
# Clusters and cloud images mount a node's temporary disks here, or name them in these variables.
_SCRATCH = ("/tmp", "/var/tmp", "/dev/shm", "/mnt/resource", "/mnt/localssd", "/opt/dlami/nvme")
_SCRATCH_VARIABLES = ("SLURM_TMPDIR", "PBS_JOBFS", "LOCAL_SCRATCH", "TMPDIR")
_SUBMIT_HOST_VARIABLES = ("SLURM_SUBMIT_HOST", "LSB_SUB_HOST", "PBS_O_HOST")


@attrs.frozen(kw_only=True)
class Mount:
    kind: str = ""  # The type of the filesystem.
    root: str = ""  # The folder that is mounted, as a path in its own filesystem.


def check(path: Path, environ: Mapping[str, str]) -> list[Finding]:
    """Check that the next attempt will find what this attempt writes to `path`."""
    place = _temporary_place(path, environ)
    if place is None:
        return []
    remedy = "use a filesystem that all nodes share, a persistent volume or an object store"
    return [Finding("storage", f"{path} is {place}", remedy)]


def _temporary_place(path: Path, environ: Mapping[str, str]) -> str | None:
    """Describe where `path` is if its files will not last, or else return None."""
    mount = mount_of(path)
    if mount.kind in _IN_MEMORY:
        return "in this node's memory"
    if mount.kind in _CONTAINER_LAYERS:
        return "on the container's own layer, which goes with the container"
    if "kubernetes.io~empty-dir" in mount.root:
        return "in an emptyDir, which goes with the pod"
    # Any other Kubernetes volume is trusted to follow the pod, even if it looks like a local disk.
    if mount.kind not in _LOCAL_DISKS or "kubernetes.io~" in mount.root:
        return None
    if _is_scratch(Path(os.path.realpath(path)), environ):
        return "on scratch space, which is this node's alone and gets wiped"
    if _may_change_nodes(environ):
        return f"on this node's own disk ({mount.kind}), and the next attempt may get another"
    return None


def mount_of(path: Path) -> Mount:
    """Return the mount that holds `path`. Its fields are empty if that cannot be told."""
    real_path = Path(os.path.realpath(path))
    deepest, depth = Mount(), -1
    with contextlib.suppress(OSError, IndexError):
        for line in MOUNTS.read_text(errors="replace").splitlines():
            about_mount, _, about_filesystem = line.partition(" - ")
            root, escaped_point = about_mount.split()[3:5]
            point = Path(_unescape(escaped_point))
            # Of two mounts at one point, the later hides the earlier.
            if real_path.is_relative_to(point) and len(point.parts) >= depth:
                deepest = Mount(kind=about_filesystem.split()[0], root=root)
                depth = len(point.parts)
    return deepest


def _unescape(text: str) -> str:
    """Undo the octal escapes with which the kernel writes spaces and the like in a path."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _is_scratch(path: Path, environ: Mapping[str, str]) -> bool:
    named = [environ.get(name, "").rstrip("/") for name in _SCRATCH_VARIABLES]
    return any(path.is_relative_to(folder) for folder in (*_SCRATCH, *named) if folder)


def _may_change_nodes(environ: Mapping[str, str]) -> bool:
    """Whether this job was submitted from another host, so that the cluster has several."""
    here = socket.gethostname().partition(".")[0]
    return any(environ.get(name, here).partition(".")[0] != here for name in _SUBMIT_HOST_VARIABLES)
