"""Shard sizes, and the cores, jobs and memory that a plan requests."""

import math

import pytest
import squares
from hypothesis import given
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.jobs import Cluster, memory
from nuctl.jobs.plan import build_plan
from nuctl.jobs.shards import find_missing_ranges, split_ranges

RANGES = st.builds(range, st.integers(0, 60), st.integers(0, 60)).filter(bool)


def build_slurm_plan(work, **settings):
    return build_plan(work, [range(work.total)], Cluster(kind="slurm", **settings))


@given(st.lists(RANGES, max_size=6), st.integers(0, 70), st.integers(1, 20))
def test_new_shards_cover_each_missing_item_once(done_ranges, total, shard_size):
    shards = split_ranges(find_missing_ranges(done_ranges, total), shard_size)
    assert [item for shard in shards for item in shard] == sorted(set(range(total)).difference(*done_ranges))
    assert all(shard and shard.start // shard_size == shard[-1] // shard_size for shard in shards)


@given(
    total=st.integers(1, 20_000),
    seconds_per_item=st.floats(1e-5, 5),
    block_size=st.sampled_from([1, 8]),
    max_shard_size=st.none() | st.integers(8, 500),
    jobs=st.integers(1, 500),
    minutes=st.integers(3, 600),
)
def test_shards_fit_walltime_and_every_job_has_work(
    total, seconds_per_item, block_size, max_shard_size, jobs, minutes
):
    work = squares.build_work(
        total, seconds_per_item, startup_seconds=5, multiple_of=block_size, max_shard_items=max_shard_size
    )
    plan = build_slurm_plan(work, jobs=jobs, walltime=minutes)
    assert sum(map(len, plan.shards)) == total
    assert all(
        shard.start % block_size == 0 and len(shard) <= (max_shard_size or total) for shard in plan.shards
    )
    assert 5 + len(plan.shards[0]) * seconds_per_item < 60 * minutes
    assert 1 <= plan.job_count <= min(jobs, math.ceil(len(plan.shards) / plan.core_count))
    assert (
        plan.job_count == 1
        or total * seconds_per_item / (plan.job_count * plan.core_count) > 5 * work.startup_seconds
    )


@pytest.mark.parametrize(
    ("total", "seconds_per_item", "jobs", "cores"),
    [(1000, 1e-3, 1, 1), (1000, 0.1, 1, 3), (4, 100, 1, 4), (10**6, 0.5, 500, 16)],
)
def test_requested_resources_scale_with_workload(total, seconds_per_item, jobs, cores):
    plan = build_slurm_plan(squares.build_work(total, seconds_per_item, startup_seconds=5), jobs=500)
    assert (plan.job_count, plan.core_count, plan.memory_mib) == (jobs, cores, 1024 * cores + 512)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step/task", {"job/memory.max": 2**26, "job/step/task/memory.max": "max"}),
        ("0::/user/session", {"user/memory.high": 2**26, "user/memory.max": 2**27}),
        ("0::/", {"memory.max": 2**26}),
        ("5:cpu,cpuacct:/a\n4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 2**26}),
    ],
)
def test_local_core_count_respects_cgroup_memory_limit(tmp_path, monkeypatch, membership, limits):
    for name, text in (limits | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    assert build_plan(squares.build_work(9, memory_gib=1 / 48), [range(9)], Cluster()).core_count == 3


def test_max_shard_items_overrides_shard_size():
    plan = build_slurm_plan(squares.build_work(1000, max_shard_items=100), shard_size=500)
    assert set(map(len, plan.shards)) == {100}


def test_array_elements_fit_walltime():
    plan = build_slurm_plan(squares.build_work(100_000, 1.0), jobs=3, walltime=10, detach=True)
    assert plan.job_count == 3
    assert sum(map(len, plan.shards[:: plan.array_length])) / plan.core_count < 600


@pytest.mark.parametrize(
    ("total", "seconds_per_item", "settings", "message"),
    [
        (4, 100, {"walltime": 1}, "more than the walltime of 1; increase `walltime`$"),
        (10**4, 1, {"shard_size": 5000}, "reduce `shard_size`"),
        (10**12, 1, {"shard_size": 1}, "over the limit of 100,000 shards"),
        (10**6, 10, {"walltime": 10, "detach": True}, "a job array is limited to 1,000"),
    ],
)
def test_plan_that_exceeds_a_limit_is_rejected(total, seconds_per_item, settings, message):
    with pytest.raises(InputError, match=message):
        build_slurm_plan(squares.build_work(total, seconds_per_item), **settings)
