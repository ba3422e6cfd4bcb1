"""Jobs that wait to be stopped, and plugins that note what happens to them."""

import signal
import threading
import time

import reprieve
from harness import checkpoints, events, finish_saving, hang, wait_for
from training import count, note, trace


def at(step, action, *arguments):
    return lambda run: action(*arguments) if run.steps + 1 == step else None


def endless(directory, **settings):
    return count(directory, 10**7, each=lambda run: time.sleep(0.001), **settings)


def started(folder):
    return wait_for(lambda: events(folder, "start"), "the start")


class Recorder:
    def __init__(self, directory, answer=True):
        self.directory, self.answer = directory, answer

    @reprieve.hookimpl
    def reprieve_requeue(self, job, notice):
        note(self.directory, "requeue", notice.reason, checkpoints(self.directory))
        return self.answer


def stuck(directory, in_c, **settings):
    def block():
        finish_saving()
        note(directory, "stuck")
        hang() if in_c else threading.Event().wait()

    count(directory, each=at(4, block), save_every=2, **settings)


class SignalsWhile:
    def __init__(self, method, after=0):
        self.method, self.after = method, after

    def _maybe(self, method):
        self.after -= method == self.method
        if method == self.method and self.after < 0:
            signal.raise_signal(signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)

    def state_dict(self):
        self._maybe("state_dict")
        return {}

    def load_state_dict(self, state):
        self._maybe("load_state_dict")


def requeues(folder, ranks=3):
    return [line for r in range(ranks) for line in trace(folder, r) if line[0] == "requeue"]


class Watcher:
    def __init__(self, directory):
        self.directory = directory

    @reprieve.hookimpl
    def reprieve_on_transition(self, old, new):
        note(self.directory, new.name)
