"""One Weights & Biases run over all attempts. Its id is kept in the run's folder."""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import importlib.util
import inspect
import json
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from reprieve import dry_run
from reprieve.checkpoint.locate import storage_at
from reprieve.errors import describe, exit_status
from reprieve.event import Event
from reprieve.hooks import hookimpl
from reprieve.job import Job
from reprieve.plugins.wandb import api_key
from reprieve.plugins.wandb import private_api as private
from reprieve.settings import Settings
from reprieve.util import threads
from reprieve.util.log import log
from reprieve.util.redact import masked

FILE, AXIS = "wandb.json", "reprieve/step"
# From `reprieve run` to a worker: where to leave the id, and the id that was left.
_NOTE, _HINT = "_REPRIEVE_WANDB_NOTE", "_REPRIEVE_WANDB_HINT"
_LONGEST_S, _INTERRUPTED = 20.0, 130


check = api_key.check


def recall(directory: Path | str) -> dict[str, str]:
    """The `id`, `project` and `entity` of the run, once an attempt has had one."""
    storage = storage_at(directory)
    try:
        found = json.loads(storage.retry(lambda: storage.read(FILE)))
        found = {"project": None, "entity": None, **found}
        return {name: str(found[name]) for name in ("id", "project", "entity") if found[name]}
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        log.warning("%s is damaged (%s), so a new run begins", storage.show(FILE), describe(error))
        return {}


def steered(given: Mapping[str, Any], known: str | None) -> dict[str, Any]:
    """The arguments of `wandb.init`, for the run with the id `known`, unless they name another."""
    arguments = dict(given)
    own = _own_id(given)
    if known and own in (None, known):
        # A branch is made once. From then on it is a run like any other.
        arguments |= {"id": known, "fork_from": None}
    if (own or known) and not any(map(arguments.get, ("resume", "fork_from", "resume_from"))):
        arguments["resume"] = "allow"
    if (given.get("mode") or _inner(given, "mode")) == "disabled":
        return arguments
    if scratch := dry_run.scratch():
        arguments |= {"mode": "offline", "dir": scratch}
    elif api_key.is_missing(os.environ) and not _inner(given, "api_key"):
        arguments["mode"] = "offline"
    return arguments


def _inner(given: Mapping[str, Any], name: str) -> Any:
    settings = given.get("settings")
    return settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)


def _own_id(given: Mapping[str, Any]) -> str | None:
    rewound = str(given.get("resume_from") or "").partition("?")[0]
    own = given.get("id") or _inner(given, "run_id") or rewound or os.environ.get("WANDB_RUN_ID")
    return own or None


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, frozenset)):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float):
        return value
    return masked(value.name if isinstance(value, enum.Enum) else str(value))


class _Axis:
    """Moves `step=` into the row, since wandb drops a row whose step it has been past."""

    def __init__(self, run: Any, plain: Callable[..., None]) -> None:
        self._run, self._plain = run, plain
        self._at: int | None = None  # what wandb's own step would be
        self._open = False  # that row is not committed yet
        self._defined: set[str] = set()

    def __call__(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        if (step is None and self._at is None) or not isinstance(data, Mapping):
            self._plain(data, None, commit)
            return
        if step is not None:
            self._define(data)
            if self._open and step != self._at:
                self._plain({}, None, True)
            self._at = int(step)
        assert self._at is not None
        self._open = not (step is None if commit is None else commit)
        self._plain({**data, AXIS: self._at}, None, not self._open)
        self._at += not self._open

    def _define(self, data: Mapping[str, Any]) -> None:
        # "*" would take the place of the script's own axes, or a framework's.
        if not self._defined and not private.defines_metrics(self._run):
            self._run.define_metric("*", step_metric=AXIS)
            self._defined.add("*")
        for name in () if "*" in self._defined else data.keys() - self._defined:
            self._defined.add(name)
            if isinstance(name, str) and name and "*" not in name:
                self._run.define_metric(name, step_metric=AXIS)


class Plugin:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._deadline = settings, math.inf
        self._wandb: Any = None
        self._run: Any = None
        self._lock = threading.RLock()
        self._is_ours = False  # the script has started no run, so this plugin has
        self._launched = False

    @hookimpl
    def reprieve_prepare_worker(self, job: Job, environ: dict[str, str]) -> None:
        """A `wandb.init` before the guard hears of nothing but the environment."""
        if "WANDB_MODE" not in environ and api_key.is_missing(environ):
            environ |= {"WANDB_MODE": "offline", api_key.KEYLESS: "1"}
        if job.rank != 0 or "WANDB_RUN_ID" in environ:
            return
        # Only the same command in the same job, started again, is sure to mean the same run.
        same = repr((job.job_id or os.getpid(), os.getcwd(), sys.argv)).encode()
        note = api_key.home(environ) / f".reprieve-{hashlib.sha256(same).hexdigest()[:16]}"
        environ[_NOTE] = str(note)
        again, self._launched = self._launched or job.restart_count > 0, True
        with contextlib.suppress(OSError):
            if not again:
                note.unlink()
            elif known := note.read_text():
                environ |= {"WANDB_RUN_ID": known, "WANDB_RESUME": "allow", _HINT: known}

    @hookimpl
    def reprieve_on_start(self, settings: Settings, job: Job, attempt: int, step: int) -> None:
        if importlib.util.find_spec("wandb") is None:
            return
        import wandb

        self._first, self._leads = step, job.rank == 0
        self._note, self._hint = os.environ.pop(_NOTE, None), os.environ.pop(_HINT, None)
        if self._hint and self._hint == os.environ.get("WANDB_RUN_ID"):
            private.forget_id()
        self._known = recall(settings.directory) if self._leads else {}
        # A plugin's own text may hold anything.
        names = tuple(type(plugin).__name__ for plugin in settings.plugins)
        self._facts: dict[str, Any] = {"attempt": attempt, "first_step": step}
        for name, value in (("settings", attrs.evolve(settings, plugins=names)), ("job", job)):
            fields = attrs.fields_dict(type(value))
            self._facts[name] = {field: _plain(getattr(value, field)) for field in fields}
        self._wandb, self._plain_init = wandb, wandb.init

        @functools.wraps(wandb.init)
        def init(*arguments: Any, **options: Any) -> Any:
            given = inspect.signature(self._plain_init).bind(*arguments, **options).arguments
            with self._lock:
                return self._init(given) if self._wandb else self._plain_init(**given)

        wandb.init = init
        self._adopt()

    @hookimpl
    def reprieve_on_step(self, step: int) -> int | None:
        """By the end of the first step, a script that means to start a run has done so."""
        if self._wandb and step > self._first and self._run is None:
            threads.within(self._patience(), self._catch_up)
        return step + 1 if self._wandb and step == self._first else None

    def _catch_up(self) -> None:
        with self._lock:
            try:
                self._adopt()  # one from `from wandb import init`
                if self._leads and self._run is None and self._wandb.run is None:
                    self._init({name: self._known.get(name) for name in ("project", "entity")})
                    self._is_ours = self._run is not None
            except Exception as error:
                log.warning("wandb could not start a run: %s", masked(describe(error)))

    def _init(self, given: Mapping[str, Any]) -> Any:
        if (given.get("reinit") or _inner(given, "reinit")) == "create_new":
            return self._plain_init(**given)  # beside the job's run
        if self._is_ours:
            self._is_ours = False
            self._run.finish()
        if not self._leads and not any(map(given.get, ("id", "group", "mode", "settings"))):
            return self._plain_init(**{**given, "mode": "disabled"})
        run = self._open(steered(given, self._known.get("id")))
        if run is not self._run and not run.disabled:
            try:
                self._attach(run, own=bool(_own_id(given)))
            except (AttributeError, ImportError) as error:  # this is inside the script's own call
                log.warning(
                    "this wandb is not as 0.32 is, so rows may be lost: %s", describe(error)
                )
        return run

    def _open(self, arguments: Mapping[str, Any]) -> Any:
        try:
            return self._plain_init(**arguments)
        except self._wandb.errors.CommError as error:
            log.warning(
                "wandb cannot go online, so it is kept offline: %s", masked(describe(error))
            )
            # The service has yet to let go of the id.
            with contextlib.suppress(Exception, SystemExit):
                self._wandb.teardown()
            return self._plain_init(**{**arguments, "mode": "offline"})

    def _reopen(self, old: Any, like: private.Likeness, run_id: str) -> Any:
        arguments = {"settings": like.settings, "config": like.config}
        run = self._open(arguments | {"id": run_id, "resume": "allow"})
        like.define_metrics(run)
        private.forward(old, run)
        return run

    def _adopt(self) -> None:
        """Take the run that the script has started, or put the right one behind its handle."""
        run, known = self._wandb.run, self._known.get("id")
        if like := private.stood_for(run):  # an earlier guard of this process was stopped
            run.finish()
            run = self._reopen(run, like, known or like.settings.run_id)
        if run is None or run is self._run or run.disabled:
            return
        own = private.was_given_id(run) and run.id != self._hint
        wanted = known or (secrets.token_hex(6) if run.id == self._hint else run.id)
        if self._leads and not own and run.id != wanted:
            like = private.Likeness.of(run)
            run.tags = (*run.tags, "reprieve-stray")
            run.finish()
            run = self._reopen(run, like, wanted)
            with contextlib.suppress(OSError):  # so that `wandb sync` passes it over
                os.rename(like.settings.sync_file, f"{like.settings.sync_file}.stray")
        self._attach(run, own=own)

    def _attach(self, run: Any, *, own: bool) -> None:
        self._run, self._wire = run, private.Wire(run)
        private.intercept_log(run, functools.partial(_Axis, run))
        if not self._leads:
            return
        run.config.update({"reprieve": self._facts}, allow_val_change=True)
        if self._known.get("id", run.id) != run.id:
            log.warning("wandb's run was %s, and the script asks for %s", self._known["id"], run.id)
        self._known = {"id": run.id, "project": run.project, "entity": run.entity}
        storage = storage_at(self._settings.directory)
        try:
            storage.retry(lambda: storage.put(FILE, json.dumps(self._known).encode()))
            if self._note and not own and not run.settings.fork_from:
                Path(self._note).parent.mkdir(exist_ok=True)
                Path(self._note).write_text(run.id)
        except OSError as error:
            log.warning("the id of wandb's run, %s, is not kept: %s", run.id, describe(error))

    @hookimpl
    def reprieve_on_event(self, event: Event) -> None:
        if event.kind != "notice" or event.details["grace"] is None:
            return
        self._deadline = min(self._deadline, time.monotonic() + event.details["grace"])
        if (run := self._run) is not None:
            # Now, since a rank that the deadline cuts short gets no further call.
            threads.within(0, run.mark_preempting)
        elif self._wandb is None:  # an attempt that stops as it loads has no start and no end
            private.limit_exit_hook(self._patience())

    def _patience(self) -> float:
        left = self._settings.grace
        if self._deadline < math.inf:
            left = self._deadline - time.monotonic()
        return min(_LONGEST_S, left / 2)

    @hookimpl
    def reprieve_on_end(self, outcome: str, error: BaseException | None) -> None:
        if self._wandb is None:
            return
        self._wandb.init, run = self._plain_init, self._run
        if outcome in ("preempted", "cut short"):
            interrupted = error is not None and exit_status(error) == _INTERRUPTED
            status = _INTERRUPTED if interrupted else self._settings.exit_code or 1
            self._close(status, preempted=not interrupted)
        elif self._is_ours:
            self._close(int(outcome == "failed"), preempted=False)
        else:  # the run stays open, as the script may have more to report
            if run is not None and threads.within(self._patience(), self._wire.is_cut):
                threads.within(self._patience(), lambda: self._revive(private.Likeness.of(run)))
            if outcome == "failed" or self._deadline < math.inf:
                private.limit_exit_hook(self._patience())
        self._wandb = None
        if outcome == "finished" and self._note:
            Path(self._note).unlink(missing_ok=True)

    def _close(self, status: int, *, preempted: bool) -> None:
        if (run := self._run) is None:
            return
        like, teardown = private.Likeness.of(run), self._wandb.teardown

        def finish() -> None:
            if preempted:
                self._run.mark_preempting()
            self._run.finish(status)

        def close() -> bool:
            try:
                finish()
            except Exception:  # a scheduler's SIGTERM goes to the service too, at any moment
                self._revive(like)
                finish()
            # Or it would be left to wandb's exit hook, which has no time limit.
            with contextlib.suppress(Exception, SystemExit):
                teardown(status)
            return True

        if not threads.within(self._patience(), close):
            log.warning("wandb has not sent everything; run: wandb sync %s", like.settings.sync_dir)
            private.skip_exit_hook()
        if not self._is_ours:
            private.stand_in(run, like)

    def _revive(self, like: private.Likeness) -> None:
        """Go on with the run on a new service."""
        for end in (self._run.finish, self._wandb.teardown):
            with contextlib.suppress(Exception, SystemExit):
                end()
        self._wire.await_service()
        self._run = self._reopen(self._run, like, like.settings.run_id)
        self._wire.resend(self._run)
        private.intercept_log(self._run, functools.partial(_Axis, self._run))
