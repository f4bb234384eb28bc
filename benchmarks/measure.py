"""Runs a nuctl command in a subprocess, and measures its time and memory."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


class Usage(NamedTuple):
    wall_s: float
    cpu_s: float  # summed over all processes
    peak_mb: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.wall_s:.2f} s, {self.cpu_s:.2f} s of CPU, {self.peak_mb:.0f} MB"


def measure_command(working_directory: Path, *arguments: object, executable: Path | None = None) -> Usage:
    """Run `nuctl --quiet ARGUMENTS` in `working_directory`, and return its resource usage.

    `executable` is the `nuctl` of another installation, which does not get this one's PYTHONPATH.
    """
    program = ["env", "-u", "PYTHONPATH", executable] if executable else [sys.executable, "-m", "nuctl"]
    # A child inherits its parent's peak memory, so this small script is an intermediate process.
    command = [sys.executable, __file__, *program, "--quiet", *map(str, arguments)]
    return Usage(*map(float, subprocess.check_output(command, cwd=working_directory).split()))


if __name__ == "__main__":
    start_s = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
    peak_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(time.perf_counter() - start_s, usage.ru_utime + usage.ru_stime, peak_mb)
    sys.exit(os.waitstatus_to_exitcode(status))
