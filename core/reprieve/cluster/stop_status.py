"""The exit statuses that the batch script and the manifest of `reprieve submit` take for a stop.

Any other status is a failure to them, which uses up one of the job's retries. The status of a stop
is the `exit_code` setting, though, which the training script may set long after the submission.

- A manifest has nothing but the status to go by. So it sets REPRIEVE_EXIT_CODE, which overrides the
  script, and its failure policy ignores that same status.
- A batch script goes by the file in which the guard leaves its decision (`requeue.py`), so the
  script's own `exit_code` stays in force. Only if that file is empty does the batch script go by
  the status, which it compares with REPRIEVE_EXIT_CODE.

Both always take the default status for a stop. They put the other one in `VARIABLE`, so that a
starting guard can warn if its own stop would not be recognised.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from reprieve.cluster import parent_launcher
from reprieve.cluster.commands import variable
from reprieve.cluster.requeue import VERDICT_VARIABLE
from reprieve.errors import CTRL_C_EXIT_CODE
from reprieve.event import Finding
from reprieve.settings import DEFAULT_EXIT_CODE, Settings

VARIABLE = "_REPRIEVE_STOP_STATUS"
SETTING_VARIABLE = "REPRIEVE_EXIT_CODE"

# Failures end with these statuses, so none of them may be taken for a stop: an exception (1), bad
# usage (2), a hang (124), a command that cannot be started (126, 127), and death by SIGILL,
# SIGABRT, SIGBUS, SIGFPE, SIGKILL or SIGSEGV.
FAILURES = (1, 2, 124, 126, 127, 132, 134, 135, 136, 137, 139)
# A batch script does not retry after these: success, the default status of a stop, and Ctrl-C.
NEVER_RETRIED = (0, DEFAULT_EXIT_CODE, CTRL_C_EXIT_CODE)


def is_announced(status: int, environ: Mapping[str, str]) -> bool:
    """Whether the batch script or the manifest has said that it takes `status` for a stop."""
    return environ.get(VARIABLE) == str(status)


def check_batch_script(settings: Settings, environ: Mapping[str, str]) -> list[Finding]:
    """Check that the batch script of `reprieve submit`, if there is one, can recognise a stop."""
    decision_file = variable(environ, VERDICT_VARIABLE)
    if decision_file is None:
        return []
    folder = os.path.dirname(decision_file)
    if os.access(folder, os.W_OK):
        return []
    status = parent_launcher.visible_status(settings.exit_code)
    if status in NEVER_RETRIED or is_announced(status, environ):
        return []
    problem = (
        f"the batch script will take a stop for a failure and use up a retry, because it does not "
        f"know exit status {status}, and the guard cannot write its decision to {folder}"
    )
    remedy = "make that folder writable here, in a container by mounting it"
    if status not in FAILURES:
        remedy += f", or submit the job again with {SETTING_VARIABLE}={status} in its environment"
    return [Finding("requeue", problem, remedy)]
