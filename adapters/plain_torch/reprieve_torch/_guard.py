"""The guard for a plain loop, in which the user names the state and marks the safe points."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from reprieve.pytorch.guard import Guard, Run


def guard(
    directory: str | os.PathLike[str], state: Mapping[str, object], **settings: Any
) -> AbstractContextManager[Run, None]:
    """Start, resume or skip the run that lives in `directory`.

    On entry, the newest good checkpoint is restored into `state` and into the objects in it. A
    value may be a module, an optimizer, any other object that is written in Python, a tensor, a
    random generator, a container or a number. On a clean exit, a last checkpoint marks the run as
    finished. `settings` are the fields of `reprieve.Settings`.
    """
    return Guard(state, {"directory": directory, **settings})
