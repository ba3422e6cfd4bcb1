"""The parent of one local rank's workers: it forks each, reports its end, and kills its leftovers.

The first worker is forked from an interpreter that has imported nothing. It writes down which of
the large libraries it imports, and with what environment. This process then imports the same, so
the next worker has them already. The user's own modules are never imported here.

It is run as a file, and uses the standard library alone.
Usage: fork_server.py SOCKET RECIPE [the command, for `ps` to show]
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import importlib
import importlib.machinery
import json
import logging
import os
import runpy
import select
import signal
import socket
import sys
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

_LIBRARIES = {
    *("torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "triton", "sympy"),
    *("numpy", "scipy", "pandas", "sklearn", "safetensors", "tokenizers", "datasets", "timm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers"),
    *("peft", "diffusers", "reprieve"),
}
# Importing waits until the worker has stopped doing so, or it would slow the start down.
_QUIET_S = 2.0
_ORPHANED, _SWEEP = signal.SIGALRM, signal.SIGVTALRM
_NOTICES = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CUDA_NOT_INITIALIZED = 3


def _prctl(option: int, value: int) -> None:
    with contextlib.suppress(AttributeError):  # not Linux
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _orphans(but: int) -> list[int]:
    """What workers have left behind. Anything that an import has started is in this session."""
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            parent, _, session = map(int, file.read().rpartition(b")")[2].split()[1:4])
            if parent == os.getpid() != session and int(name) != but:
                found.append(int(name))
    return found


def _is_installed(root: str) -> bool:
    """Many a project has a `datasets` of its own."""
    spec = importlib.machinery.PathFinder.find_spec(root)
    return root == "reprieve" or (spec is not None and "-packages/" in (spec.origin or ""))


def _set_environ(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: v for name, v in wanted.items() if os.environ.get(name) != v})


class _Recorder:
    """A finder that finds nothing. The recipe gets a line for each import and each change."""

    def __init__(self, recipe: int) -> None:
        self._recipe, self._pid = recipe, os.getpid()
        self._seen: object = None
        self._installed: dict[str, bool] = {}

    def find_spec(self, name: str, *_: object) -> None:
        root = name.partition(".")[0]
        if root not in _LIBRARIES or os.getpid() != self._pid:
            return
        if root not in self._installed:
            self._installed[root] = _is_installed(root)
        if not self._installed[root]:
            return
        if sys._getframe(1).f_back.f_code.co_name != "_find_and_load_unlocked":  # type: ignore[union-attr]
            return  # somebody is only asking whether it is installed
        lines: list[object] = [name]
        # Decoding the environment for each of thousands of imports would take long.
        logs = bool(logging.root.handlers)
        now = (dict(getattr(os.environ, "_data", os.environ)), list(sys.path), logs)
        if now != self._seen:
            self._seen = now
            lines.insert(
                0, {"environ": dict(os.environ), "path": list(map(str, sys.path)), "logs": logs}
            )
        with contextlib.suppress(OSError):
            os.write(self._recipe, "".join(json.dumps(line) + "\n" for line in lines).encode())


class _Standby:
    def __init__(self, link: socket.socket, recipe: int) -> None:
        self._link, self._recipe = link, recipe
        self._worker = 0
        self._read = self._size = 0
        self._grew = time.monotonic()
        self._context: dict[str, Any] = {}
        self._set_by_imports: dict[str, str] = {}
        self._warms = self._lingers = False

    def _say(self, **news: object) -> None:
        with contextlib.suppress(OSError):
            self._link.sendall(json.dumps(news).encode() + b"\n")

    def _sweep(self, *_: object) -> None:
        """Kill the worker and all that it has started. Each orphan leaves its own to this one."""
        self._lingers = False
        if self._worker:
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(OSError):
                    kill(self._worker, signal.SIGKILL)
        for orphan in _orphans(but=self._worker):
            with contextlib.suppress(OSError):
                os.kill(orphan, signal.SIGKILL)

    def _leave(self, *_: object) -> None:
        give_up = time.monotonic() + 5
        while (self._worker or _orphans(but=0)) and time.monotonic() < give_up:
            self._sweep()
            self._reap()
            time.sleep(0.01)
        os._exit(0)

    def _reap(self, *_: object) -> None:
        """A handler, so that an end is reported at once, also in the middle of an import."""
        # Not reaped yet, so that its id, which is its group's, cannot be given to another.
        peek = os.WEXITED | os.WNOHANG | os.WNOWAIT
        with contextlib.suppress(ChildProcessError):  # this handler has interrupted itself
            end = os.waitid(os.P_PID, self._worker, peek) if self._worker else None
            living = [
                pid for pid in _orphans(but=self._worker) if not os.waitpid(pid, os.WNOHANG)[0]
            ]
            if end is None:
                return
            # A wrapper that has died of a notice may have started something that is now saving.
            if not (self._lingers and end.si_code != os.CLD_EXITED and end.si_status in _NOTICES):
                self._sweep()
            if not living:
                status = os.waitstatus_to_exitcode(os.waitpid(self._worker, 0)[1])
                self._worker = 0
                self._say(status=status)

    def serve(self) -> dict[str, Any]:
        """Returns in each new worker, with what it is to run."""
        signal.signal(signal.SIGCHLD, self._reap)
        signal.signal(_ORPHANED, self._leave)
        signal.signal(_SWEEP, self._sweep)
        _prctl(_PR_SET_PDEATHSIG, _ORPHANED)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        while True:
            if not select.select([self._link], [], [], 0.5)[0]:
                self._warm_up()
                continue
            _, files, _, _ = socket.recv_fds(self._link, 1, 3)
            if not files:
                self._leave()
            with open(files.pop(), "rb") as file:
                request: dict[str, Any] = json.load(file)
            self._warms, self._lingers = request["warm"], not request["interpret"]
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
            self._worker = os.fork()
            if not self._worker:
                self._become_worker(request, files)
                return request
            self._say(pid=self._worker)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            for descriptor in files:
                os.close(descriptor)

    def _become_worker(self, request: dict[str, Any], outputs: list[int]) -> None:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        self._link.close()
        for target, descriptor in enumerate(outputs, 1):
            os.dup2(descriptor, target)
            os.close(descriptor)
        _set_environ(request["environ"] | self._set_by_imports)
        for number in (signal.SIGCHLD, _ORPHANED, _SWEEP):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, request["blocked"])

    def _warm_up(self) -> None:
        size = os.fstat(self._recipe).st_size
        if size != self._size:
            self._size, self._grew = size, time.monotonic()
        if not self._warms or self._read == size or time.monotonic() - self._grew < _QUIET_S:
            return
        path = list(sys.path)
        gc.disable()
        for line in os.pread(self._recipe, size - self._read, self._read).splitlines(keepends=True):
            if not line.endswith(b"\n") or select.select([self._link], [], [], 0)[0]:
                break
            self._read += len(line)
            with contextlib.suppress(Exception, SystemExit):  # the worker's attempt failed too
                self._follow(json.loads(line))
        # No collection looks at them again, so a worker does not have to copy their pages.
        gc.freeze()
        gc.enable()
        sys.path[:] = path
        if _cannot_fork() or _has_own_modules(self._context.get("path", ())):
            self._warms = False
            self._say(spoilt=True)

    def _follow(self, step: str | dict[str, Any]) -> None:
        if isinstance(step, dict):
            self._context = step
        elif step not in sys.modules:
            # Without this, asking whether there is a GPU would start CUDA.
            given = self._context["environ"] | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
            _set_environ(given)
            sys.path[:] = self._context["path"]
            # Some libraries log through the root logger only if it has a handler by then.
            logging.root.handlers[:] = [logging.NullHandler()] * self._context["logs"]
            try:
                with _written_variables(self._set_by_imports):
                    importlib.import_module(step)
            finally:
                handlers = logging.root.handlers
                handlers[:] = [each for each in handlers if type(each) is not logging.NullHandler]


@contextlib.contextmanager
def _written_variables(found: dict[str, str]) -> Iterator[None]:
    """Comparing before and after would miss one that is set to the value that it has."""
    plain, written = os.putenv, set()

    def putenv(name: Any, value: Any) -> None:
        written.add(os.fsdecode(name))
        plain(name, value)

    os.putenv = putenv
    try:
        yield
    finally:
        os.putenv = plain
        found |= {name: os.environ[name] for name in written if name in os.environ}


def _has_own_modules(path: list[str]) -> bool:
    """A library may have imported one of the script's by accident."""
    files = (
        vars(module).get("__file__")
        for module in list(sys.modules.values())
        if type(module) is types.ModuleType
    )
    theirs = (
        sys.prefix + "/lib",
        sys.base_prefix + "/lib",
        os.path.dirname(os.path.dirname(__file__)),
    )
    return any(
        isinstance(file, str)
        and file.startswith(f"{home}/")
        and not file.startswith(theirs)
        and "-packages/" not in file
        for file in files
        for home in path[:1]
    )


def _cannot_fork() -> bool:
    if threading.active_count() > 1:
        return True
    try:
        cuda = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(cuda.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


def _reseed() -> None:
    """Python reseeds its own generator in a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _execute(command: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"reprieve: {command[0]} cannot be started: {error.strerror}", file=sys.stderr)
        os._exit(127)


def _interpret(command: list[str]) -> None:
    """As `python -u SCRIPT` or `python -u -m MODULE` would."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if "__mp_main__" in sys.modules:  # multiprocessing's name for it
        sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=sys.modules["builtins"])
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {})
    sys.orig_argv = command
    as_module = command[2] == "-m"
    sys.argv = ["-m", *command[4:]] if as_module else command[2:]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(
            0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(command[2]))
        )
    try:
        if as_module:
            runpy._run_module_as_main(command[3])  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), command[2])
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader)
            vars(main).update({"__cached__": None} if sys.version_info < (3, 15) else {})
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # less this one
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _main() -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    link, recipe = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    link.set_inheritable(False)
    os.set_inheritable(recipe, False)
    itself = sys.modules["__main__"]  # noqa: F841  # a worker gives that name to its script
    request = _Standby(link, recipe).serve()
    if not request["interpret"]:
        _execute(request["command"])
    faulthandler.register(request["dump"], os.open(request["stacks"], os.O_WRONLY | os.O_APPEND))
    _reseed()
    # Or Triton's bindings would list all that is frozen as leaks.
    atexit.register(gc.unfreeze)
    sys.meta_path.insert(0, _Recorder(recipe))
    _interpret(request["command"])


if __name__ == "__main__":
    _main()
