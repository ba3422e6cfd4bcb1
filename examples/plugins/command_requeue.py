"""A requeue backend for a scheduler that Reprieve does not know. It runs a command to resubmit.

Use it as `guard(..., plugins=[Resubmit(["qsub", "job.sh"])])`.
"""

import subprocess

import reprieve


class Resubmit:
    def __init__(self, command):
        self.command = command

    @reprieve.hookimpl
    def reprieve_requeue(self, job, notice):
        return subprocess.run(self.command, timeout=20, check=False).returncode == 0
