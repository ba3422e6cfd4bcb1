"""Checks that an adapter's framework is installed, and that its version has been tested."""

from __future__ import annotations

import functools
import importlib.util
import re

from reprieve.errors import missing_extra
from reprieve.util.log import log, show_on_terminal


def require_extra(extra: str, *alternatives: str) -> None:
    """Raise an ImportError that says how to install `extra`, unless its package is installed.

    The package has the name of the extra. One of the `alternatives` will do in its place.
    """
    if not any(importlib.util.find_spec(package) for package in (extra, *alternatives)):
        raise missing_extra(extra)


@functools.cache
def warn_if_untested(package: str, installed: str, *, newest_tested: str) -> None:
    """Warn if the `installed` version is of a later minor release than `newest_tested`.

    A process gives each warning only once. Call this on rank 0, before anything is patched, so that
    the warning comes ahead of any failure that it explains.
    """
    if _minor_release(installed) > _minor_release(newest_tested):
        show_on_terminal()
        log.warning(
            "%s %s is newer than %s, the newest version that Reprieve has been tested with. "
            "Reprieve relies on its private methods, so check that a resume is exact with "
            "`reprieve drill`, or install '%s==%s.*'",
            package,
            installed,
            newest_tested,
            package,
            newest_tested,
        )


def _minor_release(version: str) -> list[int]:
    """Return the first two numbers of a version, such as [2, 7] for "2.7.0rc1"."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
