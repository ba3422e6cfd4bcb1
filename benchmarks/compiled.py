"""Time to the first step of a compiled model, after a requeue onto a node with an empty /tmp.

Usage: compiled.py [ROUNDS]
The model is on the GPU, if there is one.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
import sys, time, torch
from reprieve_torch import guard

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)
model = torch.nn.TransformerEncoder(layer, 2).to(device)
optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model)
with guard(sys.argv[1], {"model": model, "optimizer": optimizer}) as run:
    entered = time.time()
    compiled(torch.randn(8, 64, 128, device=device)).pow(2).mean().backward()
    optimizer.step()
    next(model.parameters()).sum().item()
    run.step()
    print(entered, time.time())
"""


def attempt(root, run, *, cache, node=None):
    """Seconds from the command, and from the guard, to the end of the first step."""
    environ = {k: v for k, v in os.environ.items() if not k.endswith("_CACHE_DIR")}
    with tempfile.TemporaryDirectory(dir=root) as empty:
        node = str(node or empty)
        environ |= {"TMPDIR": node, "TRITON_HOME": node, "REPRIEVE_COMPILE_CACHE": str(cache)}
        began = time.time()
        done = subprocess.run(
            [sys.executable, root / "job.py", root / run], env=environ, capture_output=True
        )
    assert done.returncode == 0, done.stderr.decode()
    entered, stepped = map(float, done.stdout.split())
    return stepped - began, stepped - entered


def main(rounds):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        (root / "job.py").write_text(JOB)
        (root / "kept").mkdir()
        contenders = {
            "`compile_cache`": lambda: attempt(root, "with", cache=True),
            "Without": lambda: attempt(root, "without", cache=False),
            "Without, on the same node": lambda: attempt(
                root, "without", cache=False, node=root / "kept"
            ),
        }
        contenders["`compile_cache`"]()
        contenders["Without, on the same node"]()
        times = {name: [] for name in contenders}
        for _ in range(rounds):
            for name, contender in contenders.items():
                times[name].append(contender())
        size = sum(path.stat().st_size for path in root.glob("with/compile-cache/*.zip"))
    ours = statistics.median(whole for whole, _ in times["`compile_cache`"])
    print("| | Command to first step, s | Over ours | The step itself, s |\n|---|---|---|---|")
    for name, pairs in times.items():
        whole, step = zip(*pairs, strict=True)
        middle = statistics.median(whole)
        spread = f"{middle:.1f} ({min(whole):.1f}-{max(whole):.1f})"
        print(f"| {name} | {spread} | {middle / ours:.2f} | {statistics.median(step):.1f} |")
    print(f"\nThe run holds {size / 1e6:.1f} MB for it.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 3)
