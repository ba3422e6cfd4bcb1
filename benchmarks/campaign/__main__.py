"""Usage, in benchmarks/: python -m campaign [FAULTS [FIRST SEED]]

Three trials run at a time. The faults of the disk need root. A trial that finds harm is kept.
"""

import collections
import itertools
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(HERE.parent / "tests"))


def main(wanted=1000, first=0):
    import conftest  # noqa: F401  # for the tests' environment, which is apart from any scheduler
    from campaign.trial import HARMS, Harm, Trial

    os.environ["PYTHONPATH"] += f"{os.pathsep}{HERE}"
    root, seeds = Path(tempfile.mkdtemp(prefix="campaign-")), itertools.count(first)
    struck, harms = collections.Counter(), collections.Counter(dict.fromkeys(HARMS, 0))

    def work(_):
        while struck.total() < wanted:
            seed = next(seeds)
            trial, said = Trial(seed, root / str(seed)), "no harm"
            try:
                trial.carry_out()
                shutil.rmtree(trial.place)
            except Harm as harm:
                harms[harm.args[0]] += 1
                said = f"{': '.join(harm.args)}, after {trial.log[-3:]}; see {trial.place}"
            struck.update(trial.struck)
            print(f"seed {seed}, {trial}: {trial.struck.total()} faults, {said}", flush=True)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    print(f"\n{struck.total()} faults in {next(seeds) - first} runs")
    for name, count in (*sorted(struck.items()), *harms.items()):
        print(f"| {name.replace('_', ' ')} | {count} |")
    return bool(harms.total())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
