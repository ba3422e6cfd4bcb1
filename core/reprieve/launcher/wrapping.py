"""Starts a worker whose command a plugin has put under another program, such as a profiler.

A scheduler signals every process of the job. nsys answers SIGTERM by leaving with no report and
another exit status, even if it was started with that signal ignored. So a wrapper starts with
signals blocked, which its helpers inherit, and a small shim unblocks them before the real command.

nsys also starts the command in a session of its own, so the shim tells the launcher its process id.
And nsys clears the umask, which would let anyone write to checkpoints, so the shim restores it.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence

BLOCKED_SIGNALS = (
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)

_SHIM = """\
import os, signal, sys
pid_file, umask, *command = sys.argv[1:]
try:
    os.write(os.open(pid_file, os.O_WRONLY), b"%d" % os.getpid())
except OSError:
    pass
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.umask(int(umask))
try:
    os.execvp(command[0], command)
except OSError as error:
    print("reprieve:", command[0], "cannot be started:", error.strerror, file=sys.stderr)
    os._exit(127)
"""


def is_wrapped(command: Sequence[str], original: Sequence[str]) -> bool:
    """Return whether `command` is `original` with more words in front."""
    return 0 < len(original) < len(command) and list(command[-len(original) :]) == list(original)


def with_shim(command: Sequence[str], original: Sequence[str], pid_file: str) -> list[str]:
    """Put the shim between the wrapper and `original`. It writes its process id to `pid_file`."""
    umask = os.umask(0o077)  # The only way to read the umask is to set it.
    os.umask(umask)
    wrapper = command[: -len(original)]
    return [*wrapper, sys.executable, "-ISc", _SHIM, pid_file, str(umask), *original]
