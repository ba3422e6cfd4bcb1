"""The exceptions that leave Reprieve."""


class ReprieveError(Exception):
    """The run cannot start, go on or be saved. The message says why, and what to change."""


class SettingError(ReprieveError, ValueError):
    """A setting or an argument has a value that cannot be used."""


class Preempted(SystemExit):
    """The run stopped for a notice and can be resumed. `code` is the process's exit status.

    It is a `SystemExit`, so `except Exception` lets it through, and the code after the guarded
    block does not run.
    """


def describe(error: BaseException) -> str:
    """One line about `error`, for a log or for another rank."""
    text = str(error).strip()
    if isinstance(error, ReprieveError):
        return text
    name = type(error).__name__
    return f"{name}: {text.splitlines()[0][:500]}" if text else name


def exit_status(error: BaseException) -> int:
    """What the process exits with, if nothing catches `error`."""
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        return int(error.code or 0)
    return 1


def missing_extra(extra: str) -> ImportError:
    return ImportError(
        f"reprieve_{extra} needs {extra}, which is not installed; install Reprieve with its "
        f"`{extra}` extra, as in: pip install '.[{extra}]'"
    )
