"""The plugin interface: the hooks, the objects that hooks return, and one run's set of plugins.

A plugin is an object or a module with methods that are marked `@reprieve.hookimpl` and named after
the hooks in `_Specs`. A method may leave out the arguments that it does not need. Plugins that are
passed to a guard come first, in their order, then installed plugins, and then the built-in ones.
`reprieve run` and `Job.current()` know only of installed plugins, since they have no guard.

There are two kinds of hook:

- A *choice* (`firstresult=True`) asks the plugins in order, and takes the first answer that is not
  None. An exception ends the call, so no later plugin is asked.
- Every other hook is *isolated*: each plugin's method is called on its own. An exception, even a
  `SystemExit`, is logged and counts as returning None. It reaches neither the run nor another
  plugin. Each class of exception is logged only once for each method.
"""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

from reprieve.errors import ReprieveError, SettingError, describe
from reprieve.settings import suggest
from reprieve.util.log import log

if TYPE_CHECKING:
    from reprieve.event import Event
    from reprieve.job import Job
    from reprieve.machine import State
    from reprieve.notice import Notice
    from reprieve.settings import Settings

hookimpl = pluggy.HookimplMarker("reprieve")
_hookspec = pluggy.HookspecMarker("reprieve")


class Agreement(Protocol):
    """Turns a notice on any rank into one safe point at which all ranks act on it."""

    def request(self, notice: Notice) -> None:
        """Take in a notice that this rank has received, without waiting for other ranks.

        Any thread may call this. A stop is requested on every rank as that rank hears of it, but a
        save may be requested on only one. An exception is logged, and the request is not repeated.
        """

    def reach(self, point: int) -> Notice | None:
        """Return the notice to act on at this safe point, or None. All ranks must get the same.

        The training thread calls this at every safe point but the last, so it has to be quick.
        `point` counts from 1 in each attempt. An exception is raised in the training loop.
        """

    def close(self) -> None:
        """Release what the agreement holds. The attempt is over, and other ranks may be gone.

        This is called on a helper thread, and is not waited for long. An exception is logged.
        """


class CheckpointWriter(Protocol):
    """Puts tensors into files and gets them back. Reprieve does everything else in a save.

    A writer is called on the training thread. If it has an attribute `background = True`, periodic
    saves call `write` on another thread, with copies of the tensors.
    """

    @property
    def name(self) -> str:
        """This is recorded in each checkpoint, so that no other writer is asked to read it."""

    def write(
        self, folder: Path, stem: str, tensors: Mapping[str, Any]
    ) -> Mapping[str, str | None]:
        """Write `tensors` to files directly in `folder`, with names that start with `stem`.

        Every rank calls this. The tensors may be the live ones, and must not be changed. Return a
        dict from each file's name to its XXH3-128 in hex, or to None to have Reprieve read the file
        back for that. An exception fails this save on all ranks, and earlier checkpoints stay.
        """

    def read(self, folder: Path, stem: str, names: Sequence[str]) -> Mapping[str, Any]:
        """Return the tensors with these names, of those written under `stem`, on the CPU.

        The files' checksums have been verified by then. An exception fails the start of the run.
        """


class Scheduler(Protocol):
    """Says which job this is, how long it has left, and why it is being stopped."""

    @property
    def job(self) -> Job:
        """The job, with `scheduler` set. A launcher's variables, such as RANK, override it."""

    def time_left(self) -> float | None:
        """Return the seconds until the job's time limit, or None if it has no limit.

        Rank 0 calls this on a helper thread, once a minute and more often near the limit. An
        exception is logged, and the last answer stays in force.
        """

    def cause(self, notice: Notice) -> str | None:
        """Return "timeout", "preemption" or "cancellation", or None if the cause is unknown.

        This is called just before `reprieve_requeue`, in the same process and on the same thread. A
        cancelled job is not requeued. An exception is logged and counts as None.
        """


class _Specs:
    @_hookspec
    def reprieve_poll_notice(self) -> Notice | None:
        """Return a notice if the run should save or stop, or else None.

        Every rank calls this about once a second, from the time that the state has been restored.
        Each plugin has a thread of its own, so it may block. A notice on one rank reaches all
        ranks. Returning an equal notice again has no further effect, so a plugin may return it for
        as long as its condition lasts. After an exception, which is logged, the polling goes on.
        """

    @_hookspec(firstresult=True)
    def reprieve_agreement(self, job: Job) -> Agreement | None:
        """Return the `Agreement` by which the ranks pick a safe point, or None for the default.

        Every rank calls this once at start-up, on the training thread, after the ranks have met.
        All ranks must return the same kind. An exception fails the start of the run on all ranks.
        """

    @_hookspec(firstresult=True)
    def reprieve_checkpoint_writer(self, settings: Settings) -> CheckpointWriter | None:
        """Return the `CheckpointWriter` to use, or None for the one that `settings.writer` names.

        Every rank calls this once at start-up, on the training thread, after the ranks have met.
        All ranks must return the same kind. An exception fails the start of the run on all ranks.
        """

    @_hookspec(firstresult=True)
    def reprieve_scheduler(self) -> Scheduler | None:
        """Return the `Scheduler` of this job, or None if this is not the plugin's kind of job.

        Every rank calls this at start-up, on the training thread, before the ranks have met.
        `reprieve run`, `reprieve doctor` and `Job.current()` call it too. The answer replaces the
        built-in scheduler and its requeue, so implement `reprieve_requeue` as well. An exception is
        raised to the caller, so the run does not start.
        """

    @_hookspec(firstresult=True)
    def reprieve_requeue(self, job: Job, notice: Notice) -> bool | None:
        """Ask for another attempt. Return True if one will come, False if not, or None to pass.

        After a stop, one rank calls this once, on a helper thread, when the last save has been
        committed or given up. That is rank 0, unless the attempt ends with an error. `reprieve run`
        calls it on node 0 instead after a failure, and after a stop that no guard has dealt with.

        It is not called for a job that was cancelled, for a notice with `requeue=False`, or if the
        settings allow no further requeue. The process does not wait for it beyond the deadline. An
        exception is recorded as the reason why the job was not requeued.
        """

    @_hookspec
    def reprieve_on_transition(self, old: State, new: State) -> None:
        """Observe that this rank has gone from one `State` to another.

        Every rank calls this for each of its transitions, in order, on any thread. The caller
        waits, even while a deadline is running, so keep it quick. An exception is logged.
        """

    @_hookspec
    def reprieve_on_event(self, event: Event) -> None:
        """Observe an event that has just been written to the journal.

        Only the process that writes the event calls this, on any thread. That is mostly rank 0, and
        for crashes, hangs and restarts it is `reprieve run` on node 0. The caller waits, so keep it
        quick. An exception is logged.
        """

    @_hookspec
    def reprieve_on_start(self, settings: Settings, job: Job, attempt: int, step: int) -> None:
        """Observe that the state has been restored to `step`, which is 0 in a new run.

        Every rank calls this once, on the training thread, before the guarded block begins. It is
        not called if a stop comes during start-up. An exception is logged, and training goes on.
        """

    @_hookspec
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        """Observe that `step` steps are complete. Return the next step to be called at, or None.

        Every rank calls this on the training thread, first right after `reprieve_on_start`, and
        then after the safe point of each step that was asked for. Other steps cost nothing. After
        None, or after an exception, which is logged, there are no more calls in this attempt.

        Call `save()` before something slow or risky. It makes a checkpoint and waits for it, so all
        ranks must call it at the same step. In the first call it does nothing.
        """

    @_hookspec
    def reprieve_on_end(self, outcome: str, error: BaseException | None, step: int) -> None:
        """Observe that the guard is being left, after the last commit and the requeue.

        `outcome` is "finished", "preempted", "cut short" or "failed". `error` is the exception that
        is leaving the block, if any. Every rank that has called `reprieve_on_start` calls this on
        the training thread, unless that thread hangs or the process is killed. The deadline of a
        stop still holds. An exception is logged, and changes neither the outcome nor the status.
        """

    @_hookspec
    def reprieve_prepare_worker(
        self, job: Job, command: list[str], environ: dict[str, str], logs: Path
    ) -> None:
        """Change a worker's `command` and `environ` in place, before the worker is started.

        `reprieve run` calls this on its main thread, on every node, before each start and restart
        of each worker. `job` has that worker's rank. An exception is logged, and the worker starts
        with the changes that had been made.

        A program that is put in front of the command gets no notices, which go straight to the
        command. `logs` is a folder for that program's files, and may not exist yet.
        """


_HOOKS = [name for name in vars(_Specs) if name.startswith("reprieve_")]
_ISOLATED = [name for name in _HOOKS if not getattr(_Specs, name).reprieve_spec["firstresult"]]


class Plugins:
    """One run's plugins. A choice is called through `hook`, and any other hook through `callers`.

    `installed` stands in for the plugins that packages provide, which are loaded if it is None.
    """

    def __init__(self, given: Sequence[object], installed: Sequence[object] | None = None) -> None:
        self._manager = pluggy.PluginManager("reprieve")
        self._manager.add_hookspecs(_Specs)
        self.hook = self._manager.hook
        # The plugin, the hook and the class of each exception that has been logged.
        self._logged: set[tuple[str, str, str]] = set()
        if installed is None:
            installed = installed_plugins()
        # pluggy calls plugins in the reverse of the order in which they were registered.
        for plugin in (*installed, *reversed(given)):
            self.add(plugin)

    def add(self, plugin: object) -> None:
        """Check and register a plugin. Built-ins come last, so they need `trylast` to give way."""
        label = _label(plugin)
        if isinstance(plugin, type):
            raise SettingError(f"the plugin {label} is a class; pass an instance: {label}()")
        if self._manager.is_registered(plugin):
            return
        self._check_methods(plugin, label)
        try:
            self._manager.register(plugin, name=f"{label}@{id(plugin):x}")
        except pluggy.PluginValidationError as error:
            raise SettingError(f"the plugin {label} cannot be used: {error}") from None

    def _check_methods(self, plugin: object, label: str) -> None:
        """Refuse a plugin with a method that would never run, which pluggy accepts in silence."""
        marked = []
        for method in dir(plugin):
            options = self._manager.parse_hookimpl_opts(plugin, method)
            if options is None:
                continue
            marked.append(method)
            hook = options.get("specname") or method
            if hook not in _HOOKS and not options.get("optionalhook"):
                raise SettingError(
                    f"the plugin {label} has {hook}, which is not a hook; {suggest(hook, _HOOKS)}"
                )
            if hook in _ISOLATED and (options.get("wrapper") or options.get("hookwrapper")):
                raise SettingError(
                    f"{label}.{method} is a wrapper, which would never run, since each plugin's "
                    f"{hook} is called on its own; make it a plain @reprieve.hookimpl that does "
                    "not yield"
                )
        for hook in _HOOKS:
            if hook not in marked and hasattr(plugin, hook):
                raise SettingError(f"{label}.{hook} would never be called; add @reprieve.hookimpl")
        if not marked:
            raise SettingError(
                f"the plugin {label} has no hooks; mark a method with @reprieve.hookimpl and name "
                f"it one of {', '.join(_HOOKS)}"
            )

    def implements(self, hook: str) -> bool:
        return bool(getattr(self.hook, hook).get_hookimpls())

    def callers(self, hook: str) -> list[Callable[..., Any]]:
        """Return a function for each implementation, which logs an exception and returns None.

        pluggy's own call would let one plugin's exception, or its slowness, reach the others.
        """
        in_order = reversed(getattr(self.hook, hook).get_hookimpls())
        return [self._isolated(hook, implementation) for implementation in in_order]

    def observe(self, hook: str, **arguments: object) -> None:
        """Call every implementation of an isolated hook, one after another."""
        for call in self.callers(hook):
            call(**arguments)

    def _isolated(self, hook: str, implementation: pluggy.HookImpl) -> Callable[..., Any]:
        def call(**arguments: object) -> Any:
            try:
                wanted = (arguments[name] for name in implementation.argnames)
                return implementation.function(*wanted)
            except (Exception, SystemExit) as error:
                # A source that fails once is likely to fail every second for days.
                key = (implementation.plugin_name, hook, type(error).__name__)
                if key not in self._logged:
                    self._logged.add(key)
                    label = _label(implementation.plugin)
                    log.warning("%s.%s raised %s", label, hook, describe(error), exc_info=True)
                return None

        return call


def require(result: object, hook: str, *members: str) -> None:
    """Check that the object that `hook` has returned has all of these members."""
    missing = [member for member in members if not hasattr(result, member)]
    if missing:
        raise SettingError(
            f"{hook} returned a {type(result).__name__}, which has no {' or '.join(missing)}; "
            f"it needs {', '.join(members)}"
        )


def _label(plugin: object) -> str:
    """Return the name of a plugin for messages: that of its module or of its class."""
    return str(getattr(plugin, "__name__", type(plugin).__name__))


def installed_plugins() -> list[object]:
    """Load the plugins of the entry-point group "reprieve". A class is given no arguments."""
    plugins = []
    entry_points = importlib.metadata.entry_points(group="reprieve")
    # They are sorted because every rank must end up with the same agreement and the same writer.
    for entry in sorted(entry_points, key=lambda entry: entry.name):
        try:
            plugin = entry.load()
            plugins.append(plugin() if isinstance(plugin, type) else plugin)
        except Exception as error:
            raise ReprieveError(
                f"the installed plugin {entry.name!r} ({entry.value}) cannot be loaded: "
                f"{describe(error)}; repair or uninstall its package"
            ) from error
    return plugins
