"""Every rule for what counts as a secret.

The logger and the journal apply `masked` to all that passes through them, so their callers need
not. Only text that leaves by another way, such as a tracker's configuration, is masked by hand.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

_SECRET_NAME = re.compile(r"KEY|TOKEN(?!IZER)|SECRET|PASS|CRED|JWT", re.IGNORECASE)
# This is narrower, because training has settings such as `pad_token`, `label_key` and `passes`.
_SECRET_SETTING = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook|jwt"
    r"|(api|access|private|licen[cs]e|wandb|ssh|account)[_.-]?key|(^|\.)(key|pwd|auth)$"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"(://)[^/\s]+(?=@)")
# The bound keeps the search linear in a long text that has many URLs.
_URL_QUERY = re.compile(r"(://[^\s?'\"]{1,2000}\?)[^\s'\"]+")
# A storage driver may quote a request without its scheme and host.
_REQUEST_QUERY = re.compile(r"((?<=\S)\?)[^\s'\"=?]+=[^\s'\"]*")
_CREDENTIAL = re.compile(
    r"""((?:(?:api|access|private|secret)[_-]?key|secret|token|passw(?:or)?d|authorization)
        ['"]?\s?[=:]\s?(?:bearer\s|basic\s)? | bearer\s) (?:'[^']*'|"[^"]*"|[^\s,;)]+)
    | \b(?:hf_|gh[pos]_|sk-|AKIA|ASIA)(?=[a-z_-]*\d|[a-z]{30})[\w-]{16,}""",
    re.IGNORECASE | re.VERBOSE,
)

# For a listing of the whole environment. A secret can have any name, so only the values of
# variables that are known to be harmless are shown there.
_HARMLESS_NAME = re.compile(
    r"(N|R)CCL_|CUDA_|CUBLAS_|NVTE_|GLOO_|UCX_|FI_|OMP_|MKL_|(PY)?TORCH|PYTHON|SLURM|REPRIEVE_|LC_"
    r"|((LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|(LD_LIBRARY_)?PATH"
    r"|HOME|HOSTNAME|LANG|PWD|SHELL|TMPDIR|USER|VIRTUAL_ENV|CONDA_PREFIX|HF_HOME)$"
)
_SUSPECT_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|CRED|AUTH|JWT|EXPORT|COMMENT|SPANK|EXTRA|HOOK")
_SUSPECT_VALUE = re.compile(r"://|(key|token|secret|passw\w*)[\s=:\"']", re.IGNORECASE)


def secrets_in_environment() -> list[str]:
    # Another thread may remove a variable meanwhile, which `os.environ.items()` does not survive.
    values = (os.environ.get(name, "") for name in list(os.environ) if _SECRET_NAME.search(name))
    # A short value is a switch, and a path only says where a secret is kept.
    return [value for value in values if len(value) >= 8 and not value.startswith("/")]


def is_secret_name(name: str) -> bool:
    """Whether a setting of this name, such as `wandb.api_key` or `hfToken`, holds a secret."""
    return _SECRET_SETTING.search(name) is not None


def masked(text: str, known: Iterable[str] | None = None) -> str:
    """Replace credentials with `***`. `known` are exact secrets, by default the environment's."""
    for secret in secrets_in_environment() if known is None else known:
        text = text.replace(secret, "***")
    for pattern in (_URL_USER, _URL_QUERY, _REQUEST_QUERY, _CREDENTIAL):
        text = pattern.sub(r"\1***", text)
    return text


def masked_json(value: Any, known: Iterable[str]) -> Any:
    """Mask each string in nested lists and dicts."""
    if isinstance(value, str):
        return masked(value, known)
    if isinstance(value, (list, tuple)):
        return [masked_json(item, known) for item in value]
    if isinstance(value, dict):
        return {key: masked_json(item, known) for key, item in value.items()}
    return value


def masked_environment(environ: Mapping[str, str]) -> str:
    """List the variables, one to a line, with the values of all but the harmless ones masked."""

    def shown(name: str, value: str) -> str:
        suspect = _SUSPECT_NAME.search(name) or _SUSPECT_VALUE.search(value)
        if suspect or not _HARMLESS_NAME.match(name):
            return "***"
        return value if value.isprintable() else ascii(value)

    return "".join(f"{name}={shown(name, value)}\n" for name, value in sorted(environ.items()))
