"""Tries each limit that the manual states from just above, under a cap of 2 GB and 10 s of CPU.

python benchmarks/limits.py [PATTERN]    # only the cases whose names match PATTERN

A case passes if nuctl exits with code 2 and a message that states the limit.
"""

import gzip
import os
import re
import resource
import shlex
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

MAX_ADDRESS_SPACE_BYTES, MAX_CPU_S = 2 * 10**9, 10
MIB = 2**20
RELEASED_DIRECTORY = Path(__file__).resolve().parents[1] / "tests/formats/released/1.0/yields"
NUCTL = [sys.executable, "-m", "nuctl", "--quiet"]
YIELD_HEADER, YIELD_ROW = "f235,f238,f239,f241,yield,error\n", "0.57,0.076,0.299,0.055,5.9,0.1\n"
XML_NAMESPACE = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'


class LimitCase(NamedTuple):
    name: str
    arguments: str
    expected_message: str  # a regular expression
    write_inputs: Callable[[], object] = lambda: None


def write_chunks(name: str, chunks: Iterable[str]) -> None:
    with gzip.open(name, "wt", 1) if name.endswith(".gz") else Path(name).open("w") as stream:
        stream.writelines(chunks)


def write_settings(text: str = "", *, samples=2, bins=24, reactors=1, detectors=1, simulate=False) -> None:
    """Write e.toml, and with `simulate` its dataset d.h5."""
    lines = [
        f"[sampling]\nsamples = {samples}\nsample_days = {min(7, 7000 / samples)}",
        f"[binning]\nbins = {bins}",
    ]
    lines += [f'[[reactors]]\nname = "R{index}"' for index in range(reactors)]
    lines += [
        f'[[detectors]]\nname = "D{index}"\nbaselines_m = {[50] * reactors}' for index in range(detectors)
    ]
    Path("e.toml").write_text("\n".join([*lines, text]))
    if simulate:
        run_setup("simulate -c e.toml --noiseless -o d.h5")


def run_setup(arguments: str) -> None:
    subprocess.run([*NUCTL, *shlex.split(arguments)], check=True, stdout=subprocess.DEVNULL)


def write_custom_systematics(count: int, rows: str, settings: str = "", **sizes) -> None:
    Path("shift.csv").write_text(rows)
    section = '[[systematics.custom]]\nname = "s{}"\ntable = "shift.csv"\n' + settings
    write_settings("\n".join(map(section.format, range(count))), **sizes)


def write_pulls() -> None:
    """Write a dataset whose drifts and custom systematics have slightly over 3400 pulls."""
    write_custom_systematics(25, ONE_SHIFT, "correlated = false", samples=620, bins=3, detectors=32)
    with Path("e.toml").open("a") as stream:  # the energy scale drifts only with a response
        stream.write("\n[response]\n[systematics]\ndrift_days = 110")
    run_setup("simulate -c e.toml --noiseless -o d.h5")


def write_background_shapes() -> None:
    rows = (f"{sample},2,8,{sample + 1}\n" for sample in range(33))
    write_chunks("shape.csv", ["sample,e_low_mev,e_high_mev,counts\n", *rows])
    write_settings(BACKGROUND.format(0) + 'table = "shape.csv"', samples=33)


def write_spectra() -> None:
    rows = (f"{2 + index / 100:.2f},{2.01 + index / 100:.2f},1,1,1,1\n" for index in range(501))
    write_chunks("t.csv", ["e_low_mev,e_high_mev,U235,U238,Pu239,Pu241\n", *rows])


def write_workbook(row_count: int = 0, shared_string_count: int = 0) -> None:
    """Write t.xlsx with rows of 99 cells, which count as 100, and with shared strings of 32 bytes."""
    import openpyxl

    openpyxl.Workbook().save("template.xlsx")
    rows = f"<row>{'<c><v>1</v></c>' * 99}</row>" * row_count
    strings = f"<si><t>{'a' * 16}</t></si>" * shared_string_count
    parts = {
        "xl/worksheets/sheet1.xml": f"<worksheet {XML_NAMESPACE}><sheetData>{rows}</sheetData></worksheet>",
        "xl/sharedStrings.xml": f"<sst {XML_NAMESPACE}>{strings}</sst>",
    }
    with zipfile.ZipFile("template.xlsx") as template, zipfile.ZipFile("t.xlsx", "w") as workbook:
        for name, content in ({name: template.read(name) for name in template.namelist()} | parts).items():
            workbook.writestr(name, content, zipfile.ZIP_DEFLATED, 1)


def write_zip(member_count: int) -> None:
    with zipfile.ZipFile("t.zip", "w") as archive:
        for index in range(member_count):
            archive.writestr(f"{index}.txt", "README")


def write_large_array() -> None:
    """Write a summation whose array `leaders/edges_mev` has one element more than 256 MiB."""
    import h5py

    run_setup("summation --bin-mev 1 -o s.h5")
    with h5py.File("s.h5", "r+") as file:
        attributes = dict(file["leaders/edges_mev"].attrs)
        del file["leaders/edges_mev"]
        array = file.create_dataset("leaders/edges_mev", (32 * MIB + 1,), "f8", compression="gzip")
        array[:] = 1
        array.attrs.update(attributes)


def write_records(sample_count: int, **sizes) -> None:
    write_settings(samples=sample_count, **sizes)
    rows = (f"{sample},R0,2.9,0.57,0.076,0.299,0.055\n" for sample in range(sample_count))
    write_chunks("history.csv", ["sample,reactor,power_gw,f235,f238,f239,f241\n", *rows])
    rows = (f"{sample},D0,2,2.01,1\n" for sample in range(sample_count))
    write_chunks("counts.csv", ["sample,detector,e_low_mev,e_high_mev,counts\n", *rows])


def write_model(energies_mev: Iterable[float]) -> None:
    rows = (f"{product},{energy_mev},1\n" for energy_mev in energies_mev for product in ("38,95", "54,139"))
    write_chunks("model.csv", ["Z,A,energy_MeV,yield\n", *rows])


def write_datasets(count: int) -> None:
    import nuctl

    for seed in range(count):
        nuctl.simulate(nuctl.Experiment(sampling={"samples": 2}), seed=seed).save(f"d{seed}.h5")


def repeat_option(flag: str, values: Iterable[object]) -> str:
    return " ".join(f"{flag} {value}" for value in values)


def join_values(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


SIMULATE, FIT = "simulate -c e.toml -o out.h5", "decompose d.h5 --method chi2 --toys 100 --cores 1 -o run"
YIELD_FIT, PREDICT = "yields fit prior.h5 --cores 1 -o out.h5", "yields predict posterior.h5"
ONE_SHIFT = "e_low_mev,e_high_mev,shift\n2,8,0.01\n"
DIAGONAL_SHIFTS = "sample,e_low_mev,e_high_mev,shift\n" + "".join(
    f"{sample},{2 + index / 4},{2.25 + index / 4},{0.01 * (index == sample)}\n"
    for sample in range(17)
    for index in range(17)
)
BACKGROUND = '[[backgrounds]]\nname = "b{}"\nevents_per_day = [1]\n'
CASES = [
    LimitCase("samples", SIMULATE, "200,?000", lambda: write_settings(samples=200_001)),
    LimitCase("bins", SIMULATE, "600", lambda: write_settings(bins=601)),
    LimitCase("reactors", SIMULATE, "32", lambda: write_settings(reactors=33)),
    LimitCase("detectors", SIMULATE, "32", lambda: write_settings(detectors=33)),
    LimitCase(
        "backgrounds", SIMULATE, "16", lambda: write_settings("".join(map(BACKGROUND.format, range(17))))
    ),
    LimitCase("custom systematics", SIMULATE, "32", lambda: write_custom_systematics(33, ONE_SHIFT)),
    LimitCase(
        "products of shapes",
        SIMULATE,
        "17 .*limit of 16",
        lambda: write_custom_systematics(1, DIAGONAL_SHIFTS, samples=17),
    ),
    LimitCase(
        "datasets",
        f"decompose {' '.join(f'd{index}.h5' for index in range(17))} --method chi2 -o run",
        "16",
        lambda: write_datasets(17),
    ),
    LimitCase("pulls", FIT, "limit of 3,400", write_pulls),
    LimitCase(
        "cells of a simulation",
        SIMULATE,
        "limit of 1,000,000,000",
        lambda: write_settings(samples=52_084, bins=600, detectors=32),
    ),
    LimitCase(
        "cells of an import",
        "import -c e.toml --history history.csv --counts counts.csv -o out.h5",
        "limit of 100,000,000",
        lambda: write_records(5209, bins=600, detectors=32),
    ),
    LimitCase(
        "cells of a fit",
        f"{FIT} --group-by time --groups 33334",
        "limit of 20,000,000",
        lambda: write_settings(samples=33_334, bins=600, simulate=True),
    ),
    LimitCase(
        "samples × detectors × reactors",
        SIMULATE,
        "limit of 10,000,000",
        lambda: write_settings(samples=9766, bins=2, reactors=32, detectors=32),
    ),
    LimitCase(
        "detectors × reactors × bins",
        SIMULATE,
        "limit of 40,000",
        lambda: write_settings(bins=40, reactors=32, detectors=32),
    ),
    LimitCase(
        "systematics × detectors × bins × channels",
        SIMULATE,
        "limit of 33,000,000",
        lambda: write_custom_systematics(
            4, ONE_SHIFT, "correlated = false", bins=39, reactors=32, detectors=32
        ),
    ),
    LimitCase(
        "shapes × detectors × channels × samples",
        f"{FIT} --group-by time --groups 2440",
        "too many to fit",
        lambda: write_settings(samples=2440, bins=2, reactors=8, detectors=8, simulate=True),
    ),
    LimitCase(
        "rows of a published table",
        "import t.csv -o out.h5",
        "2,?000",
        lambda: write_chunks("t.csv", [YIELD_HEADER, YIELD_ROW * 2001]),
    ),
    LimitCase("values of published spectra", "import --spectra t.csv -o out.h5", "2,?000", write_spectra),
    LimitCase("periods of a background shape", SIMULATE, "32", write_background_shapes),
    LimitCase(
        "toys",
        "decompose d.h5 --method chi2 --toys 100000001 -o run",
        "100,?000,?000",
        lambda: write_settings(simulate=True),
    ),
    LimitCase(
        "shards",
        "decompose d.h5 --method chi2 --toys 100001 --shard-size 1 -o run",
        "limit of 100,000 shards",
        lambda: write_settings(simulate=True),
    ),
    LimitCase(
        "array elements",
        "decompose d.h5 --method chi2 --toys 70000000 -o run "
        "--cluster slurm --detach --dry-run --cores 1 --walltime 1",
        "limited to 1,000",
        lambda: write_settings(samples=657, bins=100, simulate=True),
    ),
    LimitCase(
        "designs",
        f"forecast --vary detectors.protons={join_values(f'{index}e28' for index in range(1, 12))} "
        f"--vary reactors.cycle_days={join_values(range(100, 9191))}",
        "100,000",
    ),
    LimitCase("settings file", SIMULATE, "limit of 1 MiB", lambda: write_chunks("e.toml", ["#" * (MIB + 1)])),
    LimitCase("HDF5 array", "report s.h5 -o out.html", "limit of 256 MiB", write_large_array),
    LimitCase(
        "bytes of a table",
        "import t.csv.gz -o out.h5",
        "limit of 256 MiB",
        lambda: write_chunks("t.csv.gz", ["#" * 63 + "\n"] * (4 * MIB) + ["1"]),
    ),
    LimitCase(
        "lines of a table",
        "import t.csv.gz -o out.h5",
        "limit of 10,000,000 lines",
        lambda: write_chunks("t.csv.gz", [YIELD_HEADER, "1\n" * 10**7]),
    ),
    LimitCase(
        "lines of a 256 MiB table",
        "import t.csv.gz -o out.h5",
        "limit of 10,000,000 lines",
        lambda: write_chunks("t.csv.gz", ["1\n" * MIB] * 128),
    ),
    LimitCase(
        "cells of a table",
        "import t.csv.gz -o out.h5",
        "limit of 50,000,000",
        lambda: write_chunks("t.csv.gz", [YIELD_HEADER, "1,1,1,1,1,1\n" * 8_333_334]),
    ),
    LimitCase(
        "columns",
        "import t.csv -o out.h5",
        "limit of 5,000",
        lambda: write_chunks("t.csv", [YIELD_HEADER, "1," * 5000 + "1"]),
    ),
    LimitCase(
        "characters of a line",
        "import t.csv -o out.h5",
        "limit of 500,000",
        lambda: write_chunks("t.csv", [YIELD_HEADER, "1" * 500_001]),
    ),
    LimitCase(
        "line of the header",
        "import t.csv -o out.h5",
        "first 100 lines",
        lambda: write_chunks("t.csv", ["title\n" * 100, YIELD_HEADER, YIELD_ROW * 3]),
    ),
    LimitCase(
        "files of an archive", "summation --decay t.zip", "limit of 20,000 files", lambda: write_zip(20_001)
    ),
    LimitCase(
        "cells of a workbook",
        "import t.xlsx -o out.h5",
        "limit of 10,000,000 cells",
        lambda: write_workbook(row_count=100_001),
    ),
    LimitCase(
        "shared strings",
        "import t.xlsx -o out.h5",
        "limit of 32 MiB",
        lambda: write_workbook(shared_string_count=MIB),
    ),
    LimitCase("summation bins", "summation --bin-mev 0.02 --max-mev 12.02", "1 to 600"),
    LimitCase("summation energy", "summation --max-mev 16.01", "16 MeV"),
    LimitCase(
        "power history",
        "summation --power-history t.csv",
        "20,000",
        lambda: write_chunks("t.csv", ["days,power\n", "1,1\n" * 20_001]),
    ),
    LimitCase(
        "model energies",
        "yields pretrain --model model.csv -o out.h5",
        "limit of 200",
        lambda: write_model(index / 10 for index in range(201)),
    ),
    LimitCase(
        "model energy", "yields pretrain --model model.csv -o out.h5", "30", lambda: write_model([0, 30.01])
    ),
    LimitCase(
        "libraries",
        f"{YIELD_FIT} {repeat_option('--evaluated', (f'{index}.endf' for index in range(5)))}",
        "limit of 4",
        lambda: [Path(f"{index}.endf").touch() for index in range(5)],
    ),
    LimitCase(
        "measured points",
        f"{YIELD_FIT} --measured t.csv",
        "12,?000",
        lambda: write_chunks(
            "t.csv",
            [
                "Z,A,energy_MeV,yield,kind\n",
                *(f"42,99,{1 + index / 1e4:.5f},0.06,cumulative\n" for index in range(12_001)),
            ],
        ),
    ),
    LimitCase("chains", f"{YIELD_FIT} --chains 65", "64"),
    LimitCase("draws", f"{YIELD_FIT} --chains 16 --draws 1251", "at most 1250"),
    LimitCase(
        "predicted energies",
        f"{PREDICT} {repeat_option('--energy', (index / 10 for index in range(101)))}",
        "100",
    ),
    LimitCase(
        "energies with covariances", f"{PREDICT} -o out.h5 {repeat_option('--energy', range(11))}", "10"
    ),
    LimitCase("random tapes", f"{PREDICT} --energy 1 --random-tapes 1001", "must be from 1 to"),
]


def run_capped(command: list[str]) -> None:
    """Run `command` under the caps, and print its exit code, CPU seconds and peak resident megabytes."""
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def check_case(case: LimitCase) -> bool:
    """Run `case` in a temporary directory, print one line, and return whether it passes."""
    with TemporaryDirectory() as directory, chdir(directory):
        for name in ("prior.h5", "posterior.h5"):
            shutil.copyfile(RELEASED_DIRECTORY / name, name)
        case.write_inputs()
        # A child inherits its parent's peak memory, so a fresh interpreter is the intermediate process.
        command = [sys.executable, __file__, "--capped", *NUCTL, *shlex.split(case.arguments)]
        process = subprocess.run(command, capture_output=True, text=True, check=True)
    exit_code, cpu_s, peak_mb = map(float, process.stdout.split())
    message = " ".join(process.stderr.split())
    is_passed = exit_code == 2 and bool(re.search(case.expected_message, message))
    verdict = "ok" if is_passed else f"FAILED with exit code {exit_code:.0f}"
    print(f"{case.name:42} {cpu_s:4.1f} s {peak_mb:5.0f} MB  {verdict}  {message[-200:]}", flush=True)
    return is_passed


if __name__ == "__main__":
    if sys.argv[1:2] == ["--capped"]:
        run_capped(sys.argv[2:])
    else:
        results = [check_case(case) for case in CASES if re.search("".join(sys.argv[1:]), case.name)]
        print(f"{sum(results)} of {len(results)} cases pass")
        sys.exit(not all(results))
