"""A job that calls torch.compile, and the check that a second node compiles nothing."""

import os
import shutil
import zipfile

import torch

from reprieve_torch import guard


def compiling(directory, node, device="cpu", **settings):
    """Return the model's output, and how often Inductor found the graph in its cache."""
    from torch._dynamo.utils import counters

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(node)
    # These two features are turned off, since they take most of the time of a first compilation.
    torch._inductor.config.cpp.vec_isa_ok = False
    if hasattr(torch._inductor.config, "cpp_cache_precompile_headers"):
        torch._inductor.config.cpp_cache_precompile_headers = False
    compiled = torch.compile(lambda x: (x * 2 + 1).relu())
    with guard(directory, {}, compile_cache=True, **settings) as run:
        while run.steps < 4:
            value = compiled(torch.ones(4, device=device)).sum().item()
            run.step()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(node)
    return value, counters["inductor"]["fxgraph_cache_hit"]


def check_that_another_node_compiles_nothing(launch, folder, tmp_path, device):
    launch(compiling, folder, tmp_path / "a", device, ranks=2, simulate="TERM@3").expect(75)
    shutil.rmtree(tmp_path / "a")
    archives = [*folder.glob("compile-cache/*.zip")]
    assert launch(compiling, folder, tmp_path / "b", device, ranks=2).values == [(12, 1)] * 2
    # A compiler makes its libraries executable, and unpacking does not. So these were all unpacked.
    libraries = [path for path in tmp_path.glob("b/**/*") if path.suffix in (".so", ".cubin")]
    packed = {name for each in archives for name in zipfile.ZipFile(each).namelist()}
    assert libraries
    for path in libraries:
        assert "/".join(path.relative_to(tmp_path / "b").parts[1:]) in packed
        assert not path.stat().st_mode & 0o100
