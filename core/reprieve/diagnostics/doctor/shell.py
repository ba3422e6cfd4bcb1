"""Works out the commands of a shell script, as far as they can be known without running it.

Variables and functions are expanded. Branches and loops are read as if each ran once. Whatever only
a shell could work out, such as `$(date)`, stays as text.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePath

import attrs

from reprieve.cluster.parent_launcher import SHELLS
from reprieve.diagnostics.doctor import shell_lexer
from reprieve.diagnostics.doctor.shell_lexer import Statement

# This matches `$NAME`, `$@`, `${NAME}`, `${NAME[@]}` and `${NAME:-default}`.
_VARIABLE = re.compile(
    r"\$(?:\{(?P<braced>\w+|@)(?:\[[@*]\])?(?::?-(?P<default>[^}]{0,200}))?\}|(?P<bare>\w+|@))"
)
_ASSIGNMENT = re.compile(r"(?P<name>\w+)(?P<appends>\+?)=(?P<value>.*)", re.DOTALL)
# These words may stand before a command, and are skipped.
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
_DECLARATIONS = ("export", "readonly", "declare", "local")

# These limits bound the work for a script that recurses, or whose variables grow without end.
_LONGEST_VALUE = 4000
_MOST_VARIABLES_IN_WORD = 50
_MOST_WORDS = 500
_MOST_STATEMENTS = 5000
_DEEPEST_NESTING = 3


@attrs.frozen(kw_only=True)
class Command:
    """A command with its variables expanded and its quotes removed."""

    words: list[str]
    is_background: bool = False
    overwrites_file: bool = False  # Whether its output replaces a file, as with `> train.log`.
    directory: str = ""  # Where `cd` has led by then. It is empty if there was no `cd`.
    # The commands that this one is given to run, as with `bash -c '...'` or `trap '...'`.
    nested: list[Command] = attrs.field(factory=list)

    @property
    def program(self) -> str:
        return PurePath(self.words[0]).name

    def walk(self) -> Iterator[Command]:
        """Yield this command, and then those that are nested in it at any depth."""
        yield self
        for command in self.nested:
            yield from command.walk()


class Interpreter:
    """Goes through a script as a shell would, but runs nothing.

    Afterwards `variables` has the last value that the script gave to each variable.
    """

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._functions: dict[str, list[Statement]] = {}
        self._directory = ""
        self._statements_left = _MOST_STATEMENTS

    def commands_in(self, text: str, depth: int = 0) -> list[Command]:
        return list(self._interpret(shell_lexer.split(text), depth))

    def _interpret(self, statements: list[Statement], depth: int) -> Iterator[Command]:
        remaining = iter(statements)
        for statement in remaining:
            self._statements_left -= 1
            if self._statements_left < 0 or depth > _DEEPEST_NESTING:
                return
            if statement.defines_function or statement.words[0] == "function":
                self._functions[statement.words[-1]] = list(_take_function_body(remaining))
                continue
            words = self._assign_and_expand(statement.words)
            if not words or words[0] in ("{", "}"):
                continue
            if words[0] in self._functions:
                self.variables["@"] = " ".join(words[1:])[:_LONGEST_VALUE]
                yield from self._interpret(self._functions[words[0]], depth + 1)
            elif words[0] == "cd":
                self._directory = str(PurePath(self._directory, words[-1]))[:_LONGEST_VALUE]
            else:
                yield Command(
                    words=words,
                    is_background=statement.is_background,
                    overwrites_file=statement.overwrites_file,
                    directory=self._directory,
                    nested=self.commands_in(_nested_code(words, statement), depth + 1),
                )

    def _assign_and_expand(self, words: list[str]) -> list[str]:
        """Carry out a statement's assignments, and return the command after them, expanded."""
        is_declaration = words[0] in _DECLARATIONS
        for index, word in enumerate(words):
            if assignment := _ASSIGNMENT.match(word):
                self._assign(assignment)
            elif not is_declaration and word not in _KEYWORDS + _DECLARATIONS:
                command = words[index : index + _MOST_WORDS]
                return [expanded for written in command for expanded in self._expand(written)]
        return []

    def _assign(self, assignment: re.Match[str]) -> None:
        name, value = assignment["name"], assignment["value"]
        if value.startswith("("):  # An array is kept as its elements, with spaces between them.
            value = value[1:-1]
        value = shell_lexer.unquote(self._substitute_variables(value))
        if assignment["appends"]:
            value = f"{self.variables.get(name, '')} {value}"
        self.variables[name] = value[:_LONGEST_VALUE]

    def _expand(self, word: str) -> list[str]:
        text = shell_lexer.unquote(self._substitute_variables(word))
        # A variable that stands alone may hold a whole command, so its value is split into words.
        if _VARIABLE.fullmatch(word.strip('"')):
            return re.findall(shell_lexer.WORD, text)
        return [text]

    def _substitute_variables(self, word: str) -> str:
        """Replace each variable with its value or its default. An unknown one stays as text."""

        def value(match: re.Match[str]) -> str:
            name = match["braced"] or match["bare"]
            return self.variables.get(name, match["default"] or match[0])

        text = _VARIABLE.sub(value, word[:_LONGEST_VALUE], count=_MOST_VARIABLES_IN_WORD)
        return text[:_LONGEST_VALUE]


def _take_function_body(statements: Iterator[Statement]) -> Iterator[Statement]:
    """Consume the statements from a `{` to its matching `}`, and yield all but that `}`."""
    open_braces = 0
    for statement in statements:
        if statement.words[0] == "{":
            open_braces += 1
        elif statement.words[0] == "}":
            open_braces -= 1
        if open_braces <= 0:
            return
        yield statement


def _nested_code(words: list[str], statement: Statement) -> str:
    """Return the code of a trap, or the code that a shell among `words` is given to run."""
    if words[0] == "trap":
        return words[1] if len(words) > 1 else ""
    for index, word in enumerate(words):
        if PurePath(word).name in SHELLS:
            for flag, code in itertools.pairwise(words[index:]):
                if re.fullmatch(r"-\w*c", flag):
                    return code
            return statement.here_document
    return ""
