import os
import re
import runpy
import sys

import pytest

from harness import ROOT

ABOUT_VARIABLES = "`ignore=|could not be checked|NameError"


def run(script, directory, *arguments):
    sys.argv = [script, *arguments]
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_an_example_resumes_exactly(launch, tmp_path, framework):
    def weights(name, code, **env):
        job = launch(run, f"train_{framework}.py", tmp_path / name, env=env).expect(code)
        assert not re.search(ABOUT_VARIABLES, job.output)
        return job.output.partition("weights:")[2].split()[:1]

    assert not weights("stopped", 75, REPRIEVE_SIMULATE="TERM@30")
    assert weights("stopped", 0) == weights("alone", 0) != []


def test_the_plain_example_gets_no_warning_about_its_variables(launch, tmp_path):
    for _ in range(2):  # The second run finds that the first has finished.
        job = launch(run, "train.py", tmp_path, "run", "--epochs=1").expect(0)
        assert not re.search(ABOUT_VARIABLES, job.output)
