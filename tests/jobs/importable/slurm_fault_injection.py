"""Wrapper scripts for the real sbatch, squeue and scancel that inject the faults of an overloaded site."""

import os
import shutil

PROGRAMS = ("sbatch", "squeue", "scancel")
WRAPPER_SCRIPT = r"""#!/bin/bash
directory={directory} program={program}
exec 9>>"$directory/$program.calls" && flock 9
call_index=$(wc -l <"$directory/$program.calls") fault_sequence=$(<"$directory/$program.faults")
fault=${{fault_sequence:call_index % ${{#fault_sequence}}:1}}
echo "$fault $*" >&9 && exec 9>&-

# The real cluster acts as the second cluster, so a call that does not select it finds no jobs.
if [[ -e $directory/secondary ]]; then
    [[ $1 == --clusters=secondary ]] || exit 0
    shift
    [[ $program == squeue ]] && echo "CLUSTER: secondary"
fi
# As in SLURM, the last --array takes effect, and each element counts as one job towards the limit.
if [[ $program == sbatch && -e $directory/limit ]]; then
    job_count=1
    [[ $* =~ .*--array=0-([0-9]+) ]] && job_count=$((BASH_REMATCH[1] + 1))
    queued_count=$({squeue} --noheader --array --partition=narrow --states=PENDING,RUNNING | wc -l)
    ((queued_count + job_count > $(<"$directory/limit"))) && fault=l
fi
case $fault in
    .) exec {real} "$@" ;;
    a) {real} "$@" >/dev/null 2>&1 ;;
    t) script=$(cat) && {real} "$@" <<<"$script" >/dev/null && exec {real} "$@" <<<"$script" ;;
    l) echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2 && exit 1 ;;
esac
echo "$program: error: Socket timed out on send/recv operation" >&2
exit 1
"""


class SlurmFaultInjector:
    """Makes each program cycle through a fault sequence, with one character per call.

    `.` succeeds. `x` times out. `a` times out after executing the request. `t` submits the job twice, as if
    an earlier call had been delayed. `l` is rejected by a limit on submitted jobs. In `directory`, the file
    `limit` sets such a limit for the partition `narrow`, and the file `secondary` simulates a second cluster.
    """

    def __init__(self, directory):
        self.directory, self.search_path = directory, f"{directory}{os.pathsep}{os.environ['PATH']}"
        directory.mkdir()
        for program in PROGRAMS:
            real_paths = {"real": shutil.which(program), "squeue": shutil.which("squeue")}
            script = WRAPPER_SCRIPT.format(directory=directory, program=program, **real_paths)
            (directory / program).write_text(script)
            (directory / program).chmod(0o755)
        self.set_faults()

    def set_faults(self, **fault_sequences):
        """Set each program's fault sequence (by default, no faults) and clear its call log."""
        for program in PROGRAMS:
            (self.directory / f"{program}.faults").write_text(fault_sequences.get(program, "."))
            (self.directory / f"{program}.calls").write_text("")

    def read_fault_history(self, program):
        """Return the fault character of each call of `program` since `set_faults`."""
        return "".join(line[0] for line in (self.directory / f"{program}.calls").read_text().splitlines())
