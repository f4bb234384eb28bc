"""The parallel map by forks, in a process of its own, because pytest's may have threads."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal
from nuctl.errors import NuctlError
from nuctl.forking import fork_limit, map_in_forks

os.process_cpu_count = lambda: 2
fork_limit.set({limit})
parent_pid = os.getpid()
try:
    print(map_in_forks(lambda item: {expression}, [3, 2, 0]))
except (NuctlError, ZeroDivisionError) as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks are used only on Linux")
@pytest.mark.parametrize(
    ("limit", "expression", "expected"),
    [
        (4, "item * (os.getpid() != parent_pid)", "[3, 2, 0]"),
        (1, "item * (os.getpid() == parent_pid)", "[3, 2, 0]"),
        (4, "1 / item", "division by zero"),
        (4, "os.kill(os.getpid(), signal.SIGKILL)", "a child process was killed"),
    ],
)
def test_forks_return_ordered_results_and_report_failures(limit, expression, expected):
    program = PROGRAM.format(limit=limit, expression=expression)
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).startswith(
        expected
    )
