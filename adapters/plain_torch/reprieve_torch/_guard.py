"""In a plain loop, the user marks the safe points and names the state."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from reprieve.pytorch.guard import Guard, Run
from reprieve.pytorch.session import Arguments


def guard(
    directory: str | os.PathLike[str], state: Mapping[str, object], **settings: Any
) -> AbstractContextManager[Run, None]:
    """Start, resume or skip the run that lives in `directory`.

    On entry, the newest good checkpoint is restored into the values of `state`: anything with
    `state_dict` and `load_state_dict`, a tensor, a generator, or a dict or list. On a clean exit,
    a last checkpoint marks the run finished. `settings` are the fields of `reprieve.Settings`.
    """
    return Guard(Arguments.check(state, {"directory": directory, **settings}))
