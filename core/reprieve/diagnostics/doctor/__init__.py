"""The checks of `reprieve doctor`.

`command`, `folder` and `script` each have a `check` for one kind of target. The other modules serve
`script`: `shell_lexer` and `shell` read the batch script, `find_command` picks the command that
trains, and the modules named `script_*` check that command.
"""
