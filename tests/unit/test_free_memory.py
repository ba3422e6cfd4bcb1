"""The memory that a job can still take, from files that are laid out as the kernel's are."""

from pathlib import Path

import pytest

from reprieve.util import linux

VERSION_1 = {
    "proc/self/cgroup": "4:memory:/job/step\n",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/job/memory.stat": "total_cache 650\ntotal_rss 300\ntotal_shmem 200\n",
}
VERSION_2 = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "1000\n",
    "sys/fs/cgroup/job/memory.stat": "anon 300\nfile 650\nshmem 200\nshmem_thp 0\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_shared_memory_counts_against_a_limit_and_the_page_cache_does_not(
    tmp_path, monkeypatch, files
):
    for name, text in (files | {"proc/meminfo": "MemAvailable:  9000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def in_tmp_path(first, *others):
        is_the_kernels = str(first).startswith(("/proc", "/sys"))
        return Path(f"{tmp_path}{first}" if is_the_kernels else first, *others)

    monkeypatch.setattr(linux, "Path", in_tmp_path)
    assert linux.available_memory() == 500
