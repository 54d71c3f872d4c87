import subprocess
import sys

import pytest

from motune import system

GIB = 2**30


@pytest.mark.parametrize(
    ("memberships", "files", "threads", "memory"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": GIB}, 2, GIB),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 8, 64 * GIB),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000", "a/b/memory.max": GIB}, 1, GIB),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": GIB},
            3,
            GIB,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8, 64 * GIB),
        (None, {}, 8, 64 * GIB),
    ],
)
def test_a_containers_limits_count(memberships, files, threads, memory, tmp_path, monkeypatch):
    for name, text in (files | ({"memberships": memberships} if memberships else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda process: range(8))
    monkeypatch.setattr(system.os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    assert (system.available_threads(), system.available_memory()) == (threads, memory)


def test_windows_is_told_which_systems_are_supported():
    script = "import importlib.metadata, os; os.name = 'nt'; del os.sysconf, os.register_at_fork; import motune"
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ImportError: motune runs on Linux" in error
