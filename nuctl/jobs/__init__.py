"""Run the shards of any workload locally or on a cluster. This package contains no physics."""

from nuctl.jobs.cluster import Cluster, read_site
from nuctl.jobs.control import RunStatus, cancel_run, run_status
from nuctl.jobs.lock import lock_run_directory
from nuctl.jobs.resume import RunManifest
from nuctl.jobs.run import check_cluster, run_shards
from nuctl.jobs.run_directory import read_requested_total
from nuctl.jobs.shards import Shard, list_shards
from nuctl.jobs.work import Work

__all__ = [
    "Cluster",
    "RunManifest",
    "RunStatus",
    "Shard",
    "Work",
    "cancel_run",
    "check_cluster",
    "list_shards",
    "lock_run_directory",
    "read_requested_total",
    "read_site",
    "run_shards",
    "run_status",
]
