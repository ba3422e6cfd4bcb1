"""Finds out whether wandb will find an API key. The key itself never leaves this module."""

from __future__ import annotations

import configparser
import contextlib
import importlib.util
import netrc
import os
import sys
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

from reprieve.event import Finding
from reprieve.plugins.wandb import private_api
from reprieve.settings import Settings

# `reprieve run` sets this variable when it has put a worker into offline mode for lack of a key.
FORCED_OFFLINE = "_REPRIEVE_WANDB_KEYLESS"
_NO_KEY = Finding(
    "tracker",
    "there is no API key for Weights & Biases, so the run is kept offline",
    "run `wandb login` or export WANDB_API_KEY; if the script logs in, set WANDB_MODE=online",
)


def check(settings: Settings) -> list[Finding]:
    """Check that wandb is installed, and that it will be able to go online."""
    if importlib.util.find_spec("wandb") is None:
        return [Finding("tracker", "wandb is switched on, but not installed", "pip install wandb")]
    if os.environ.get(FORCED_OFFLINE):
        return [_NO_KEY]
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        return []  # The script has already started a run, so wandb has all that it needs.
    if is_missing(os.environ):
        return [_NO_KEY]
    return check_export(os.environ.get("SBATCH_EXPORT") or "ALL")


def check_export(export: str) -> list[Finding]:
    """Check that a job will have a key if it is submitted with `sbatch --export=<export>`."""
    exported = {entry.partition("=")[0] for entry in export.upper().split(",")}
    if "ALL" in exported or "WANDB_API_KEY" in exported:
        return [_NO_KEY] if is_missing(os.environ) else []
    without_key = {name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"}
    if "SLURM_JOB_ID" not in os.environ and is_missing(without_key):
        problem = "sbatch's export keeps WANDB_API_KEY from a job, so its run would be offline"
        return [Finding("tracker", problem, "run `wandb login`, which writes ~/.netrc")]
    return []


def is_missing(environ: Mapping[str, str]) -> bool:
    """Whether wandb would need a key and find none.

    This looks in the same places as wandb does. Asking wandb would cost a second for its import.
    """
    settings_files = configparser.ConfigParser(interpolation=None)
    folders = environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"), wandb_folder(environ)
    with contextlib.suppress(configparser.Error, ValueError):
        settings_files.read(os.path.expanduser(f"{folder}/settings") for folder in folders)

    def setting(name: str) -> str:
        value = (
            getattr(private_api.loaded_settings(), name, None)
            or environ.get(f"WANDB_{name.upper()}")
            or settings_files.get("default", name, fallback="")
        )
        return str(value).strip()

    if setting("mode") in ("offline", "dryrun", "disabled"):
        return False
    if setting("api_key") or setting("identity_token_file"):
        return False
    return not _netrc_has_key(environ.get("NETRC") or "~/.netrc", setting("base_url"))


def _netrc_has_key(path: str, base_url: str) -> bool:
    try:
        host = urllib.parse.urlsplit(base_url).netloc or "api.wandb.ai"
        entry = netrc.netrc(os.path.expanduser(path)).authenticators(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        return False
    if entry is None:
        return False
    _login, _account, password = entry
    return bool(password.strip())


def wandb_folder(environ: Mapping[str, str]) -> Path:
    """Return the folder in which wandb keeps its runs and a project's settings."""
    return Path(environ.get("WANDB_DIR") or ".", "wandb").absolute()
