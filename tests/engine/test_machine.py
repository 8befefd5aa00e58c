"""Containers' quotas, read from made-up control groups."""

import os

import pytest

import fastols
from fastols.engine import machine
from fastols.engine.buffers import check_fits

V1 = "5:memory:/pod/app\n3:cpu,cpuacct:/pod/app\n1:name=systemd:/\n0::/"
V2 = "0::/pod/app"


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def forget():
        machine._core_quota.cache_clear()
        machine.usable_memory.cache_clear()

    def contain(groups, files):
        for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
            path = (tmp_path / "sys/fs/cgroup" / name).resolve()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        forget()

    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    yield contain
    forget()


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        (V2, {"pod/app/cpu.max": "250000 100000"}, 3),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        (V2, {"cpu.max": "9000000 100000", "other/cpu.max": "1 1"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        (V1, {"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 64),
        ("nonsense", {"cpu.max": "5 0"}, 64),
    ],
)
def test_cores_are_within_the_quota(contain, groups, files, cores):
    contain(groups, files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (V2, {"pod/app/memory.max": "max", "pod/memory.max": 2**28}),
        (V1, {"memory/pod/app/memory.limit_in_bytes": 2**28}),
        (V1, {"memory/pod/memory.limit_in_bytes": 2**63, "memory/memory.limit_in_bytes": 2**28}),
    ],
)
def test_memory_is_within_the_quota(contain, groups, files):
    contain(groups, files)
    check_fits(2**27, "This")
    with pytest.raises(fastols.ArgumentError, match="container"):
        check_fits(2**27 + 1, "This")
