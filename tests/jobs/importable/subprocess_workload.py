"""A task that starts a subprocess and writes a text shard. The run directory's name is the start method."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor


def write_shard(run_directory, items, path):
    (run_directory / f"pid-{os.getpid()}").touch()
    while len(list(run_directory.glob("pid-*"))) < 2:  # forces one shard to run in another process
        time.sleep(0.05)
    with ProcessPoolExecutor(1, multiprocessing.get_context(run_directory.name)) as pool:
        square = pool.submit(pow, 3, 2).result()
    path.write_text(str(square))


def is_valid_shard(path):
    return path.read_text() == "9"
