"""A batch script as sbatch reads it, and where its warning signal goes."""

from __future__ import annotations

import contextlib
import enum
import re
import signal
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from reprieve.event import Finding
from reprieve.util import units

# The controller looks every 30 s, and adds 30 s of lead.
EARLY_S = 60
DEFAULT_LEAD_S = 60
MOST_LEAD_S = 65535

_SHORT: dict[str, str] = dict(
    re.findall(
        r"(\w):(\S+)",
        "A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir "
        "d:dependency e:error F:nodefile G:gpus H:hold h:help i:input J:job-name k:no-kill "
        "L:licenses M:clusters m:distribution N:nodes n:ntasks O:overcommit o:output p:partition "
        "Q:quiet q:qos S:core-spec s:oversubscribe t:time v:verbose W:wait w:nodelist x:exclude",
    )
)
_SWITCHES = "HhkOQsvW"
# sbatch takes any unambiguous start of a name. These are the ones read here, and their neighbours.
KNOWN = re.findall(
    r"\S+",
    "gpus gpus-per-node gpus-per-task gres gres-flags job-name no-kill no-requeue nodefile "
    "nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node open-mode output "
    "reboot requeue reservation signal time time-min wrap",
)
_WORD = re.compile(r"""#.*|((?:[^\s"'\\#]|\\.?|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')+)""")

Option = tuple[str, str | None]


def options(words: Sequence[str]) -> list[Option]:
    """Long names and values. Raises ValueError for a word that belongs to no option."""
    found: list[Option] = []
    open_ended = False
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            longer = [known for known in KNOWN if known.startswith(name)]
            found.append((longer[0] if len(longer) == 1 else name, value if equals else None))
            open_ended = not equals
        elif re.match(r"-[A-Za-z]", word):
            letters = word[1:]
            while letters and letters[0] in _SWITCHES:
                found.append((_SHORT[letters[0]], None))
                letters = letters[1:]
            if letters and letters[0] not in _SHORT:
                raise ValueError(f"-{letters[0]} is not a short option of sbatch; use the long one")
            if letters:
                found.append((_SHORT[letters[0]], letters[1:] or None))
            open_ended = len(letters) == 1
        elif open_ended:
            found[-1], open_ended = (found[-1][0], word), False
        else:
            raise ValueError(f"{word[:60]!r} belongs to no option")
    return found


def count(options: Mapping[str, str | None], name: str) -> int | None:
    """Of `--nodes=2`, `--gpus-per-node=a100:4` or `--gres=gpu:4`."""
    pattern = (
        r"(?:.*,)?gpu:(?:[^,]*:)?(\d{1,6})(?:,.*)?" if name == "gres" else r"(?:.*:)?(\d{1,6})"
    )
    match = re.fullmatch(pattern, (options.get(name) or "")[:200].strip())
    return int(match[1]) if match else None


def directive(name: str, value: str | None) -> str:
    """The line that gives sbatch exactly this. The value must be one line."""
    if value is None:
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w%+,./:=@\[\]-]+", value, re.ASCII):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def _words(text: str) -> Iterable[str]:
    for word in filter(None, _WORD.findall(text)):
        yield re.sub(r"""\\(.)|["']""", lambda match: match[1] or "", word)


@attrs.frozen(kw_only=True)
class Script:
    options: dict[str, str | None]
    unread: list[tuple[int, str]]  # a line that was meant as a directive, and why it is none


def read(text: str) -> Script:
    found: dict[str, str | None] = {}
    unread = []
    begun, document = False, None
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        bare = line.strip()
        if document:  # another script, which this one writes
            document = None if bare == document else document
        elif bare in ("#SBATCH hetjob", "#SBATCH packjob"):
            continue
        elif line.startswith("#SBATCH") and not begun:
            try:
                for name, value in options(list(_words(line[7:]))):
                    found.pop(
                        {"requeue": "no-requeue", "no-requeue": "requeue"}.get(name, ""), None
                    )
                    found[name] = value
            except ValueError as error:
                unread.append((number, f"makes sbatch fail: {error}"))
        elif line.startswith("#SBATCH"):
            unread.append((number, "is ignored, as it comes after the first command"))
        elif bare.startswith("#SBATCH"):
            unread.append((number, "is ignored, as it is indented"))
        # `##SBATCH` and `# SBATCH` are how people turn one off.
        elif re.match(r"#sbatch\s+-", bare, re.IGNORECASE):
            unread.append((number, "is ignored, as SBATCH is not in capitals"))
        elif bare and not bare.startswith("#"):
            opens = re.search(r"""(?<!<)<<-? ?["']?([A-Za-z_]\w*)""", bare)
            begun, document = True, opens and opens[1]
    return Script(options=found, unread=unread)


def duration(text: str) -> float | None:
    """A time limit in seconds, or None for no limit. A bare number is minutes."""
    text = text.strip()
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    match = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9})(?::(\d{1,6}))?(?::(\d{1,6}))?", text, re.ASCII)
    if match is None:
        raise ValueError("write minutes, MM:SS, HH:MM:SS, D-HH, D-HH:MM or D-HH:MM:SS")
    days, first, second, third = (int(field or 0) for field in match.groups())
    if match[1] is None and match[4] is None:
        return float(first * 60 + second) or None
    return float(days * 86400 + first * 3600 + second * 60 + third) or None


@attrs.frozen(kw_only=True)
class Warning:
    signal: signal.Signals
    lead: int
    to_shell: bool

    def __str__(self) -> str:
        return f"{'B:' * self.to_shell}{self.signal.name.removeprefix('SIG')}@{self.lead}"


def warning(text: str) -> Warning:
    match = re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@(\d{1,5}))?", text.strip(), re.IGNORECASE)
    if match and int(match[3] or 0) <= MOST_LEAD_S:
        with contextlib.suppress(ValueError):
            return Warning(
                signal=units.one_signal(match[2]),
                lead=int(match[3] or DEFAULT_LEAD_S),
                to_shell="B" in (match[1] or "").upper(),
            )
    raise ValueError(f"write a signal and up to {MOST_LEAD_S} seconds, as in USR1@120")


def is_worthwhile(lead: float, limit: float | None) -> bool:
    """Whether a warning leaves most of the time limit for training."""
    return limit is not None and lead + EARLY_S <= limit / 2


class Place(enum.Enum):
    """Where Python, or its launcher, runs."""

    STEP = "under srun"
    SHELL = "in the batch shell's place, by exec"
    CHILD = "as a child of the batch shell"


def check_warning(
    asked: Warning | None,
    place: Place,
    *,
    limit: float | None,
    signals: Collection[signal.Signals],
    torchrun: str | None,
    traps: bool,
) -> list[Finding]:
    """`torchrun` is its command, if it is the launcher."""
    found = []
    right = f"--signal={'B:' * (place is Place.SHELL)}{'TERM' if torchrun else 'USR1'}@120"
    if place is Place.CHILD and not (asked and asked.to_shell and traps):
        problem = "Python is a child of the batch shell, where Slurm's warnings do not reach it"
        found.append(Finding("srun", problem, "start it with srun"))
    if asked is None:
        if is_worthwhile(DEFAULT_LEAD_S, limit):
            problem = (
                "the batch script has no --signal, so only the guard's own clock stops it in time"
            )
            found.append(Finding("signal", problem, f"add #SBATCH {right}"))
        return found

    flag = f"--signal={asked}"
    if place is Place.STEP and asked.to_shell and not traps:
        problem = f"{flag} goes to the batch shell alone, and not to srun's tasks"
        found.append(Finding("signal", problem, "take the B: out"))
    if place is Place.SHELL and not asked.to_shell:
        problem = f"{flag} goes to job steps alone, and Python runs in none"
        found.append(Finding("signal", problem, "put B: before the signal, or use srun"))
    direct = not (asked.to_shell and traps)
    if direct and asked.signal not in signals:
        problem = f"{flag} asks for a signal that is not in the `signals` setting"
        found.append(Finding("signal", problem, f"add it there, or use {right}"))
    handled = re.search(r"signals[-_]to[-_]handle[\s=\0]+([\w,\"']+)", torchrun or "")
    survives = asked.signal.name in (handled[1] if handled else "SIGTERM SIGINT SIGHUP SIGQUIT")
    if direct and torchrun and not survives:
        problem = f"torchrun dies of {asked.signal.name}, which {flag} asks for"
        found.append(Finding("torchrun", problem, f"use {right}, or start the ranks with srun"))
    if limit is not None and asked.lead + EARLY_S >= limit:
        problem = (
            f"{flag} can come {units.show_seconds(asked.lead + EARLY_S)} before a limit of "
            f"{units.show_seconds(limit)}, so each attempt may be stopped as it starts"
        )
        found.append(Finding("lead", problem, "shorten the lead, raise --time, or drop --signal"))
    return found
