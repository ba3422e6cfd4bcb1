"""The plugin interface: the hooks, and the kinds of object that hooks return."""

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
        """This rank has a notice. Called from any thread; it must not wait for other ranks."""

    def reach(self, point: int) -> Notice | None:
        """The training thread is at safe point number `point`, counted from 1 in each attempt.

        Return the notice to act on here, or None. All ranks must get the same answer.
        """

    def close(self) -> None:
        """The attempt is over. Other ranks may be gone already."""


class CheckpointWriter(Protocol):
    """Puts tensors into files and gets them back. The core does everything else.

    With an attribute `background = True`, periodic saves call `write` on another thread.
    """

    @property
    def name(self) -> str:
        """Recorded in each checkpoint, so that no other writer is asked to read it."""

    def write(
        self, folder: Path, stem: str, tensors: Mapping[str, Any]
    ) -> Mapping[str, str | None]:
        """Write `tensors` to files directly in `folder`, with names that start with `stem`.

        Called on every rank. Return each file's name, with its XXH3-128 in hex if that was worked
        out on the way, or None to have the core read it back. The tensors may be live ones.
        """

    def read(self, folder: Path, stem: str, names: Sequence[str]) -> Mapping[str, Any]:
        """Return these tensors, of those written under `stem`, on the CPU."""


class Scheduler(Protocol):
    """Says what job this is, how long it has left, and why it is being stopped."""

    @property
    def job(self) -> Job:
        """With `scheduler` set. A launcher's variables, such as RANK, are laid over it."""

    def time_left(self) -> float | None:
        """Seconds to the time limit, or None if there is none. Asked on rank 0, off its thread."""

    def cause(self, notice: Notice) -> str | None:
        """Asked after the commit: "timeout", "preemption", "cancellation", or None if unknown."""


class _Specs:
    @_hookspec
    def reprieve_poll_notice(self) -> Notice | None:
        """Signal source. Called on every rank about once a second, on a thread of its own."""

    @_hookspec(firstresult=True)
    def reprieve_agreement(self, job: Job) -> Agreement | None:
        """Rank agreement. Called once on every rank, at start-up."""

    @_hookspec(firstresult=True)
    def reprieve_checkpoint_writer(self, settings: Settings) -> CheckpointWriter | None:
        """Checkpoint writer. Called once on every rank, at start-up."""

    @_hookspec(firstresult=True)
    def reprieve_scheduler(self) -> Scheduler | None:
        """Job identity. Called on every rank at start-up. None: this is not its kind of job."""

    @_hookspec(firstresult=True)
    def reprieve_requeue(self, job: Job, notice: Notice) -> bool | None:
        """Requeue backend. Called once, on one rank. True: another attempt will come."""

    @_hookspec
    def reprieve_on_transition(self, old: State, new: State) -> None:
        """Observer of the state machine, on every rank."""

    @_hookspec
    def reprieve_on_event(self, event: Event) -> None:
        """Observer of the journal, on the rank that writes the event."""

    @_hookspec
    def reprieve_on_start(self, settings: Settings, job: Job, attempt: int, step: int) -> None:
        """The state has been restored to `step`. On every rank's training thread."""

    @_hookspec
    def reprieve_on_step(self, step: int, save: Callable[[], None]) -> int | None:
        """`step` steps are complete. Return the next count to be called at, or None.

        Called after `reprieve_on_start`, and then as asked, on the training thread. `save()` makes
        a checkpoint before something slow. All ranks must call it at the same step.
        """

    @_hookspec
    def reprieve_on_end(self, outcome: str, error: BaseException | None, step: int) -> None:
        """The guard is being left, after the commit and the requeue. On the training thread."""

    @_hookspec
    def reprieve_prepare_worker(
        self, job: Job, command: list[str], environ: dict[str, str], logs: Path
    ) -> None:
        """In `reprieve run`, before each start of each worker. Change the list and dict in place.

        A program that is put in front of the command is kept from notices, which go to the
        command itself. `logs` is a folder for that program's files, and may not exist yet.
        """


_HOOKS = [name for name in vars(_Specs) if name.startswith("reprieve_")]
# Each implementation of these hooks is called on its own, by `Plugins.callers`.
_ISOLATED = [name for name in _HOOKS if not getattr(_Specs, name).reprieve_spec["firstresult"]]


class Plugins:
    """One run's plugins. The user's come before installed ones, and those before the built-ins."""

    def __init__(self, given: Sequence[object], installed: Sequence[object] | None = None) -> None:
        self._manager = pluggy.PluginManager("reprieve")
        self._manager.add_hookspecs(_Specs)
        self._reported: set[tuple[str, str]] = set()
        installed = installed_plugins() if installed is None else installed
        # pluggy calls the plugin that was registered last first.
        for plugin in (*installed, *reversed(given)):
            self.add(plugin)
        self.hook = self._manager.hook

    def add(self, plugin: object) -> None:
        """Register a plugin. Built-ins are added last, so they use `trylast` to let others win."""
        label = _label(plugin)
        if isinstance(plugin, type):
            raise SettingError(f"the plugin {label} is a class; pass an instance: {label}()")
        if self._manager.is_registered(plugin):
            return
        marked = {
            name: options.get("specname") or name
            for name in dir(plugin)
            if (options := self._manager.parse_hookimpl_opts(plugin, name)) is not None
        }
        for name, hook in marked.items():
            options = self._manager.parse_hookimpl_opts(plugin, name)
            if hook not in _HOOKS and not (options and options.get("optionalhook")):
                raise SettingError(
                    f"the plugin {label} has {hook}, which is not a hook; {suggest(hook, _HOOKS)}"
                )
            if hook in _ISOLATED and options and (options["wrapper"] or options["hookwrapper"]):
                raise SettingError(
                    f"{label}.{name} is a wrapper, which would never run, since each plugin's "
                    f"{hook} is called on its own; make it a plain @reprieve.hookimpl that does "
                    "not yield"
                )
        for name in _HOOKS:
            if name not in marked and hasattr(plugin, name):
                raise SettingError(f"{label}.{name} would never be called; add @reprieve.hookimpl")
        if not marked:
            raise SettingError(
                f"the plugin {label} has no hooks; mark a method with @reprieve.hookimpl and name "
                f"it one of {', '.join(_HOOKS)}"
            )
        try:
            self._manager.register(plugin, name=f"{label}@{id(plugin):x}")
        except pluggy.PluginValidationError as error:
            raise SettingError(f"the plugin {label} cannot be used: {error}") from None

    def implements(self, hook: str) -> bool:
        return bool(getattr(self.hook, hook).get_hookimpls())

    def callers(self, hook: str) -> list[Callable[..., Any]]:
        """Return a function for each implementation, which logs an exception and returns None.

        pluggy's own call would let one plugin's exception, or its slowness, reach the others.
        """
        in_order = reversed(getattr(self.hook, hook).get_hookimpls())
        return [self._isolated(hook, implementation) for implementation in in_order]

    def observe(self, hook: str, **arguments: object) -> None:
        for call in self.callers(hook):
            call(**arguments)

    def _isolated(self, hook: str, impl: pluggy.HookImpl) -> Callable[..., Any]:
        def call(**arguments: object) -> Any:
            try:
                return impl.function(*(arguments[name] for name in impl.argnames))
            except (Exception, SystemExit) as error:
                # A source that fails is likely to fail every second for days.
                key = (impl.plugin_name + hook, type(error).__name__)
                if key not in self._reported:
                    self._reported.add(key)
                    label = _label(impl.plugin)
                    log.warning("%s.%s raised %s", label, hook, describe(error), exc_info=True)
                return None

        return call


def require(found: object, hook: str, *members: str) -> None:
    missing = [member for member in members if not hasattr(found, member)]
    if missing:
        raise SettingError(
            f"{hook} returned a {type(found).__name__}, which has no {' or '.join(missing)}; "
            f"it needs {', '.join(members)}"
        )


def _label(plugin: object) -> str:
    return str(getattr(plugin, "__name__", type(plugin).__name__))


def installed_plugins() -> list[object]:
    found = []
    # They are sorted because every rank must end up with the same agreement and the same writer.
    for entry in sorted(importlib.metadata.entry_points(group="reprieve"), key=lambda e: e.name):
        try:
            plugin = entry.load()
            found.append(plugin() if isinstance(plugin, type) else plugin)
        except Exception as error:
            raise ReprieveError(
                f"the installed plugin {entry.name!r} ({entry.value}) cannot be loaded: "
                f"{describe(error)}; repair or uninstall its package"
            ) from error
    return found
