"""A worker that a plugin has put under another program, such as a profiler.

A scheduler signals every process of the job. nsys answers SIGTERM by leaving with no report and
another exit status, even if it was started with that signal ignored. So a wrapper starts with
signals blocked, which its helpers inherit, and they are unblocked just before the real command.
nsys also starts that in a session of its own, so the command has to say which process it is,
and with no umask, which would leave checkpoints for anyone to write to.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

_UNWRAP = """\
import os, signal, sys
try:
    os.write(os.open(sys.argv[1], os.O_WRONLY), b"%d" % os.getpid())
except OSError:
    pass
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(number, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.umask(int(sys.argv[2]))
try:
    os.execvp(sys.argv[3], sys.argv[3:])
except OSError as error:
    print("reprieve:", sys.argv[3], "cannot be started:", error.strerror, file=sys.stderr)
    os._exit(127)
"""


def is_wrapped(command: Sequence[str], plain: Sequence[str]) -> bool:
    return 0 < len(plain) < len(command) and list(command[-len(plain) :]) == list(plain)


def announced(command: Sequence[str], plain: Sequence[str], path: str) -> list[str]:
    """`command`, changed so that the process id of `plain` is written to `path`."""
    os.umask(umask := os.umask(0o077))
    return [*command[: -len(plain)], sys.executable, "-ISc", _UNWRAP, path, str(umask), *plain]
