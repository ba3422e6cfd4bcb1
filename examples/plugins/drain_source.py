"""A source of notices that stops the job when a file marks the node for draining.

Use it as `guard(..., plugins=[Drain("/etc/drain")])`.
"""

from pathlib import Path

import reprieve


class Drain:
    def __init__(self, marker):
        self.marker = Path(marker)

    @reprieve.hookimpl
    def reprieve_poll_notice(self):
        if self.marker.exists():
            return reprieve.Notice("node is draining", grace=60)
        return None
