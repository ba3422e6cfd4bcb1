"""The command line as a user calls it, and arguments that are hard to quote."""

from click.testing import CliRunner

from reprieve.cli import main


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


AWKWARD = ["a b", "'", '"', "$HOME", "$(id)", "$$", "`id`", "a\nb", "a\r\nb", "", "\\", "*", ":"]
