"""Splits the text of a bash script into statements, and their words. It expands nothing.

This is no full parser. It knows just enough of bash to find the commands in a usual batch script.
"""

from __future__ import annotations

import re

import attrs

# Parentheses nested up to three deep, as in `$(dirname $(pwd))` or in an array.
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]{0,500}\)){0,500}\)){0,2000}\)"
_WORD_PIECES = (
    r"""[^\s;&|<>()"'`$\\]""",  # An ordinary character.
    r"\\.",  # An escaped character.
    r'"(?:[^"\\]|\\.)*"',
    r"'[^']*'",
    r"`[^`]*`",
    rf"(?:\$|(?<==)){_PARENTHESES}",  # `$(command)`, or the array in `NAME=(a b)`.
    r"\$",
)
WORD = f"(?:{'|'.join(_WORD_PIECES)})+"
_TOKENS = (
    r"\\\n",  # A continued line.
    r"\#[^\n]*",  # A comment.
    r"""<<-?[ \t]*["']?(?P<delimiter>\w+)["']?""",  # The start of a here-document.
    r"(?P<function>\(\s?\))",  # The `()` after the name of a function.
    rf"(?P<redirect>[\d&]?(?:>>|>&|[<>]))[ \t]*(?:{WORD})?",
    r"(?P<end>&&|\|\||[;&|\n()])",  # Whatever ends a statement.
    rf"(?P<word>{WORD})",
)
_TOKEN = re.compile("|".join(_TOKENS), re.DOTALL)
_QUOTING = re.compile(
    r"""\\\n|\\(?P<escaped>.)|"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'""", re.DOTALL
)


@attrs.define
class Statement:
    """A simple command as it is written. Its words still have their quotes and variables."""

    words: list[str] = attrs.field(factory=list)
    is_background: bool = False
    overwrites_file: bool = False  # Whether its output replaces a file, as with `> train.log`.
    here_document: str = ""
    defines_function: bool = False


def split(text: str) -> list[Statement]:
    """Return the statements of a script. Each `{` and each `}` is a statement of its own."""
    statements = [Statement()]
    # The text of a here-document begins only on the line after the statement that reads it.
    awaiting_document: list[tuple[str, Statement]] = []
    position = 0
    while token := _TOKEN.search(text, position):
        position, current = token.end(), statements[-1]
        if token["word"] in ("{", "}"):
            statements += [Statement([token["word"]]), Statement()]
        elif token["word"]:
            current.words.append(token["word"])
        elif token["delimiter"]:
            awaiting_document.append((token["delimiter"], current))
        elif token["function"]:
            current.defines_function = True
        elif token["redirect"] in (">", "1>", "&>"):
            current.overwrites_file = "/dev/" not in token[0]
        elif token["end"]:
            current.is_background = token["end"] == "&"
            statements.append(Statement())
            if token["end"] == "\n":
                for delimiter, reader in awaiting_document:
                    reader.here_document, position = _here_document(text, position, delimiter)
                awaiting_document.clear()
    return [statement for statement in statements if statement.words]


def _here_document(text: str, position: int, delimiter: str) -> tuple[str, int]:
    """Return the here-document that begins at `position`, and the position after its delimiter."""
    end = re.compile(rf"^\t*{delimiter}$", re.MULTILINE).search(text, position)
    if end is None:
        return text[position:], len(text)
    return text[position : end.start()], end.end()


def unquote(word: str) -> str:
    """Return a word without its quotes, escapes and line continuations."""

    def content(match: re.Match[str]) -> str:
        if match["double"]:
            return re.sub(r"\\(\W)", r"\1", match["double"])
        return match["escaped"] or match["single"] or ""

    return _QUOTING.sub(content, word)
