"""Time and peak memory of every command and notebook function, on a small input and at ten times the size.

    python benchmarks/commands.py [PATTERN ...] [--size SIZE] [--data DATA] [--baseline NUCTL] [--repeat N]

The cases are in cases.py, and `--list` names them. A PATTERN is a name, with wildcards as in 'nuctl.*'.
An input file is made when a case first needs it, and is not timed.
"""

import argparse
import os
import re
import shlex
import time
from contextlib import ExitStack, chdir
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from cases import COMMANDS, FUNCTIONS, INPUT_COMMANDS, SIZES
from measure import EXAMPLES, Usage, measure_command

import nuctl


@dataclass(frozen=True)
class Workspace:
    """The directory in which one installation of nuctl runs the cases of one size."""

    directory: Path
    size: dict
    executable: Path | None  # None for this installation

    def write_inputs(self, data_directory: Path | None) -> None:
        """Write the inputs that no command makes."""
        (self.directory / "examples").symlink_to(EXAMPLES)
        if data_directory:
            (self.directory / "data").symlink_to(data_directory)
        (self.directory / "e.toml").write_text(self.size["settings"])
        f239 = np.linspace(0.23, 0.36, self.size["groups"])
        table = np.column_stack(
            [0.925 - 1.19 * f239, 0.075 + 0 * f239, f239, 0.19 * f239, 6.45 - 1.96 * f239]
        )
        np.savetxt(self.directory / "table.csv", table, header="f235 f238 f239 f241 yield")
        np.savetxt(self.directory / "covariance.csv", 1e-4 * np.eye(len(f239)) + 0.005)

    def prepare(self, template: str, **values: object) -> str:
        """Fill in `template`, and make the missing inputs that it names."""
        text = template.format(**self.size, **values)
        for name in re.findall(r"[\w.-]+", text):
            if (
                name in INPUT_COMMANDS
                and name not in values.values()
                and not (self.directory / name).exists()
            ):
                self.run_command(INPUT_COMMANDS[name], output=name)
        return text

    def run_command(self, template: str, **values: object) -> Usage:
        """Run a command, and return its usage. `values` complete the template."""
        arguments = shlex.split(self.prepare(template, **values))
        return measure_command(self.directory, *arguments, executable=self.executable)

    def measure_command(self, template: str) -> Usage:
        """Run a command with a new output path, so that nothing is resumed."""
        with TemporaryDirectory(dir=self.directory) as output_directory:
            return self.run_command(template, output=Path(output_directory, "output"))

    def measure_function(self, template: str) -> float:
        """Return the seconds of one call, without those that load its arguments."""
        *statements, call = self.prepare(template).split("; ")
        with chdir(self.directory):
            exec("\n".join(statements), namespace := {"nuctl": nuctl})
            start_s = time.perf_counter()
            eval(call, namespace)
        return time.perf_counter() - start_s


def measure_case(name: str, workspaces: list[Workspace], repeat_count: int) -> str:
    """Return the fastest of `repeat_count` runs. The installations alternate, so that they share any load."""
    if name in FUNCTIONS:
        return f"{min(workspaces[0].measure_function(FUNCTIONS[name]) for _ in range(repeat_count)):.3f} s"
    runs = [[space.measure_command(COMMANDS[name]) for space in workspaces] for _ in range(repeat_count)]
    usage, *baselines = map(min, zip(*runs, strict=True))
    return str(usage) + "".join(
        f"; baseline {other}: {other.wall_s / usage.wall_s:.2f}×, {other.cpu_s / usage.cpu_s:.2f}× CPU"
        for other in baselines
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--list", action="store_true", help="print the names of the selected cases")
    parser.add_argument("--size", choices=SIZES, help="by default both")
    parser.add_argument("--data", type=os.path.abspath, help="shared/data; without it, its cases are skipped")
    parser.add_argument(
        "--baseline", type=os.path.abspath, help="another nuctl executable to run the commands"
    )
    parser.add_argument("--repeat", type=int, default=1, help="report the fastest of this many runs")
    options = parser.parse_args()
    templates = COMMANDS | FUNCTIONS
    for pattern in options.patterns:
        if not any(fnmatchcase(name, pattern) for name in templates):
            parser.error(f"no case matches '{pattern}'")
    names = [name for name in templates if any(fnmatchcase(name, pattern) for pattern in options.patterns)]
    if options.list:
        parser.exit(message="\n".join([*names, ""]))
    for size_name in [options.size] if options.size else SIZES:
        with ExitStack() as stack:
            workspaces = [
                Workspace(Path(stack.enter_context(TemporaryDirectory())), SIZES[size_name], executable)
                for executable in dict.fromkeys([None, options.baseline])
            ]
            for workspace in workspaces:
                workspace.write_inputs(options.data)
            for name in names:
                if options.data or not re.search(r"yields|summation|sum_spectra|release", name):
                    print(
                        f"{size_name}: {name}: {measure_case(name, workspaces, options.repeat)}", flush=True
                    )


if __name__ == "__main__":
    main()
