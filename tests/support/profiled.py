"""What the tests of the profiling plugins share."""

import json
from pathlib import Path

import reprieve
from harness import events


def profiles(folder):
    return sorted(path.name for path in Path(folder).glob("profiles/*"))


def read(folder, pattern):
    [path] = Path(folder).glob(f"profiles/*{pattern}")
    return json.loads(path.read_text())


def steps_in(profile):
    """Return the steps that have a range in the trace."""
    names = (event["name"] for event in profile["traceEvents"])
    return sorted({int(name.split("#")[1]) for name in names if name.startswith("ProfilerStep#")})


def saved(folder):
    return [event.step for event in events(folder, "save")]


def reports(tmp_path):
    """Return the reports of nsys."""
    return sorted(tmp_path.rglob("*.nsys-rep"))


def by_hand(module, folder, **settings):
    """Call a plugin's hooks as an attempt of four steps would. Tests that mock CUDA use this."""
    plugin = module.Plugin(reprieve.Settings(directory=folder, profile_steps="2-3", **settings))
    plugin.reprieve_on_start(reprieve.Job(), 1)
    step = 0
    while step is not None:
        step = plugin.reprieve_on_step(step, lambda: None)
    plugin.reprieve_on_end("finished", None, 4)
