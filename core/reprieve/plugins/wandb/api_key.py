"""Whether wandb will find an API key. The key itself goes nowhere from here."""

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
from reprieve.plugins.wandb import private_api as private
from reprieve.settings import Settings

KEYLESS = "_REPRIEVE_WANDB_KEYLESS"  # from `reprieve run`, which has set the mode to offline
_NO_KEY = Finding(
    "tracker",
    "there is no API key for Weights & Biases, so the run is kept offline",
    "run `wandb login` or export WANDB_API_KEY; if the script logs in, set WANDB_MODE=online",
)


def check(settings: Settings) -> list[Finding]:
    if importlib.util.find_spec("wandb") is None:
        return [Finding("tracker", "wandb is switched on, but not installed", "pip install wandb")]
    started = getattr(sys.modules.get("wandb"), "run", None) is not None
    if os.environ.get(KEYLESS) or (not started and is_missing(os.environ)):
        return [_NO_KEY]
    return [] if started else check_export(os.environ.get("SBATCH_EXPORT") or "ALL")


def check_export(passed: str) -> list[Finding]:
    """`passed` is the value of sbatch's --export."""
    inherits = {"ALL", "WANDB_API_KEY"} & {part.split("=")[0] for part in passed.upper().split(",")}
    bare = {name: value for name, value in os.environ.items() if name != "WANDB_API_KEY"}
    if inherits and is_missing(os.environ):
        return [_NO_KEY]
    if not inherits and "SLURM_JOB_ID" not in os.environ and is_missing(bare):
        problem = "sbatch's export keeps WANDB_API_KEY from a job, so its run would be offline"
        return [Finding("tracker", problem, "run `wandb login`, which writes ~/.netrc")]
    return []


def is_missing(environ: Mapping[str, str]) -> bool:
    """Looks where wandb does, without the second that it takes to import."""
    files = configparser.ConfigParser(interpolation=None)
    places = environ.get("WANDB_CONFIG_DIR", "~/.config/wandb"), home(environ)
    with contextlib.suppress(configparser.Error, ValueError):
        files.read(os.path.expanduser(f"{place}/settings") for place in places)

    def setting(name: str) -> str:
        value = getattr(private.session(), name, None) or environ.get(f"WANDB_{name.upper()}")
        return str(value or files.get("default", name, fallback="")).strip()

    if setting("mode") in ("offline", "dryrun", "disabled"):
        return False
    if setting("api_key") or setting("identity_token_file"):
        return False
    with contextlib.suppress(OSError, ValueError, netrc.NetrcParseError):
        host = urllib.parse.urlsplit(setting("base_url")).netloc or "api.wandb.ai"
        entry = netrc.netrc(os.path.expanduser(environ.get("NETRC") or "~/.netrc"))
        return not (entry.authenticators(host) or "   ")[2].strip()
    return True


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("WANDB_DIR") or ".", "wandb").absolute()
