"""Each recipe prints the same lines however it is stopped, and gets no warning."""

import os
import runpy

import pytest

from harness import ROOT

RECIPES = ROOT / "examples/recipes"
# In the sweep, a notice comes to the first trial that has yet to take the step.
STOPS = {
    "random_windows": [5, 20, 47],
    "recurrent": [5, 12, 30],
    "reinforcement": [30, 130, 270],
    "phases": [5, 16, 27],
    "sweep": [24, 11, 20],
}


def run(name, directory):
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    runpy.run_path(str(RECIPES / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", sorted(path.stem for path in RECIPES.glob("*.py")))
def test_a_recipe_resumes_exactly_and_without_a_warning(launch, tmp_path, name):
    def printed(folder, stop=None):
        env = {"REPRIEVE_SIMULATE": f"TERM@{stop}"} if stop else {}
        job = launch(run, name, tmp_path / folder, env=env).expect(75 if stop else 0)
        assert "reprieve: warning:" not in job.output
        return [line for line in job.output.splitlines() if not line.startswith("reprieve:")]

    expected = printed("alone")
    assert [line for stop in [*STOPS[name], None] for line in printed("stopped", stop)] == expected
    assert printed("stopped") == expected[-1:], "a finished run, started again"
