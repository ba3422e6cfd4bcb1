import os
import runpy

import pytest

from harness import ROOT


def run(script, directory):
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")


@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
def test_an_example_resumes_exactly(launch, tmp_path, framework):
    def weights(name, code, **env):
        job = launch(run, f"train_{framework}.py", tmp_path / name, env=env).expect(code)
        return job.output.partition("weights:")[2].split()[:1]

    assert not weights("stopped", 75, REPRIEVE_SIMULATE="TERM@30")
    assert weights("stopped", 0) == weights("alone", 0) != []
