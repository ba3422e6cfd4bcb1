"""The commands of a shell script, as far as they can be known without running it.

Branches and loops are read as if each ran once. What only a shell could work out stays as text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import PurePath

import attrs

from reprieve.cluster.parent_launcher import SHELLS

_NESTED = r"\((?:[^()]|\((?:[^()]|\([^()]{0,500}\)){0,500}\)){0,2000}\)"
_WORD = (
    rf"""(?:[^\s;&|<>()"'`$\\]|\\.|"(?:[^"\\]|\\.)*"|'[^']*'|`[^`]*`|(?:\$|(?<==)){_NESTED}|\$)+"""
)
_TOKEN = re.compile(
    rf"""\\\n|\#[^\n]*|<<-?[ \t]*["']?(?P<marker>\w+)["']?|(?P<function>\(\s?\))"""
    rf"""|(?P<redirect>[\d&]?(?:>>|>&|[<>]))[ \t]*(?:{_WORD})?"""
    rf"""|(?P<end>&&|\|\||[;&|\n()])|(?P<word>{_WORD})""",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?:\{(\w+|@)(?:\[[@*]\])?(?::?-([^}]{0,200}))?\}|(\w+|@))")
_KEYWORDS = (
    "if",
    "then",
    "else",
    "elif",
    "fi",
    "do",
    "done",
    "while",
    "until",
    "!",
    "time",
    "eval",
)
_DECLARING = ("export", "readonly", "declare", "local")
_LONGEST_VALUE, _MOST_CALLS, _DEEPEST = 4000, 5000, 3


@attrs.frozen(kw_only=True)
class Call:
    words: list[str]
    background: bool = False
    overwrites: bool = False  # a file, with its output
    directory: str = ""
    inner: list[Call] = attrs.field(factory=list)  # what a shell in it, or a trap, is given to run

    @property
    def program(self) -> str:
        return PurePath(self.words[0]).name

    def walk(self) -> Iterator[Call]:
        yield self
        for call in self.inner:
            yield from call.walk()


@attrs.define
class _Raw:
    words: list[str] = attrs.field(factory=list)
    background: bool = False
    overwrites: bool = False
    document: str = ""
    defines: bool = False


def _split(text: str) -> list[_Raw]:
    found, at = [_Raw()], 0
    documents: list[tuple[str, _Raw]] = []
    while match := _TOKEN.search(text, at):
        at, last = match.end(), found[-1]
        if match["word"] in ("{", "}"):
            found += [_Raw([match["word"]]), _Raw()]
        elif match["word"]:
            last.words.append(match["word"])
        elif match["marker"]:
            documents.append((match["marker"], last))
        elif match["function"]:
            last.defines = True
        elif match["redirect"] in (">", "1>", "&>"):
            last.overwrites = "/dev/" not in match[0]
        elif match["end"]:
            last.background = match["end"] == "&"
            found.append(_Raw())
            while match["end"] == "\n" and documents:
                marker, reader = documents.pop(0)
                end = re.compile(rf"^\t*{marker}$|\Z", re.MULTILINE).search(text, at)
                assert end is not None
                reader.document, at = text[at : end.start()], end.end()
    return [raw for raw in found if raw.words]


def _unquoted(word: str) -> str:
    pattern = r"""\\\n|\\(.)|"((?:[^"\\]|\\.)*)"|'([^']*)'"""
    return re.sub(
        pattern,
        lambda m: m[1] or re.sub(r"\\(\W)", r"\1", m[2] or "") or m[3] or "",
        word,
        flags=re.DOTALL,
    )


class Reader:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._functions: dict[str, list[_Raw]] = {}
        self._directory = ""
        self._left = _MOST_CALLS

    def read(self, text: str, depth: int = 0) -> list[Call]:
        return list(self._run(_split(text), depth))

    def _run(self, raws: list[_Raw], depth: int) -> Iterator[Call]:
        rest = iter(raws)
        for raw in rest:
            self._left -= 1
            if self._left < 0 or depth > _DEEPEST:
                return
            if raw.defines or raw.words[0] == "function":
                self._functions[raw.words[-1]] = list(_body(rest))
                continue
            words = self._assign(raw.words)
            if not words or words[0] in ("{", "}"):
                continue
            if words[0] in self._functions:
                self.variables["@"] = " ".join(words[1:])[:_LONGEST_VALUE]
                yield from self._run(self._functions[words[0]], depth + 1)
            elif words[0] == "cd":
                self._directory = str(PurePath(self._directory, words[-1]))[:_LONGEST_VALUE]
            else:
                yield Call(
                    words=words,
                    background=raw.background,
                    overwrites=raw.overwrites,
                    directory=self._directory,
                    inner=self.read(_code_in(words, raw.document), depth + 1),
                )

    def _assign(self, words: list[str]) -> list[str]:
        """Take in the assignments, and return the command after them with its variables filled."""
        for at, word in enumerate(words):
            if match := re.match(r"(\w+)(\+?)=(.*)", word, re.DOTALL):
                value = match[3][1:-1] if match[3].startswith("(") else match[3]
                before = self.variables.get(match[1], "") + " " if match[2] else ""
                self.variables[match[1]] = (before + _unquoted(self._fill(value)))[:_LONGEST_VALUE]
            elif word not in _KEYWORDS + _DECLARING:
                if words[0] in _DECLARING:
                    continue
                return [part for word in words[at : at + 500] for part in self._parts(word)]
        return []

    def _parts(self, word: str) -> list[str]:
        text = _unquoted(self._fill(word))
        # A variable that stands alone may hold a whole command.
        return re.findall(_WORD, text) if _VARIABLE.fullmatch(word.strip('"')) else [text]

    def _fill(self, word: str) -> str:
        def value(match: re.Match[str]) -> str:
            return self.variables.get(match[1] or match[3], match[2] or match[0])

        return _VARIABLE.sub(value, word[:_LONGEST_VALUE], count=50)[:_LONGEST_VALUE]


def _body(rest: Iterator[_Raw]) -> Iterator[_Raw]:
    depth = 0
    for raw in rest:
        depth += {"{": 1, "}": -1}.get(raw.words[0], 0)
        if depth <= 0:
            return
        yield raw


def _code_in(words: list[str], document: str) -> str:
    if words[0] == "trap":
        return "".join(words[1:2])
    for at, word in enumerate(words):
        if PurePath(word).name in SHELLS:
            flags = [i for i in range(at, len(words) - 1) if re.fullmatch(r"-\w*c", words[i])]
            return words[flags[0] + 1] if flags else document
    return ""
