"""Site profiles, and the job scripts rendered from them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import squares
from hypothesis import given, settings
from hypothesis import strategies as st

from nuctl.errors import InputError
from nuctl.formats.settings import validate_settings
from nuctl.jobs import Cluster, read_site, run_shards
from nuctl.jobs.cluster import Site, parse_memory_mib, parse_walltime_seconds
from nuctl.jobs.plan import build_plan
from nuctl.jobs.slurm.scripts import build_detached_scripts, read_site_template

SHELL_TEXT = st.text("a '\"`$();&|#*\\{}~!é", min_size=1, max_size=12)


@pytest.fixture
def get_dry_run_lines(tmp_path, capsys):
    def capture_lines(profile="", run_directory="run", **overrides):
        (tmp_path / "site.toml").write_text(profile)
        cluster = read_site(tmp_path / "site.toml", dry_run=True, **overrides)
        run_shards(squares.build_work(1600, 1), tmp_path / run_directory, cluster)
        return capsys.readouterr().out.splitlines()

    return capture_lines


def test_profile_is_rendered_and_overrides_take_precedence(get_dry_run_lines):
    profile = """
        partition = "long"
        account = 12345
        walltime = 02:00:00
        cores = "16"
        host = "login1"
        worker_interface = "ib1"
        modules = ["python/3.12"]
        extra_directives = ["--qos=normal", "--mem-per-cpu=2G"]
        skip_directives = ["--nodes"]
    """
    lines = get_dry_run_lines(profile, partition="short", interface="ib0")
    directives = [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")]
    assert directives[2:] == [
        *("partition=short", "account=12345", "time=02:00:00", "ntasks=1", "cpus-per-task=16"),
        *("export=ALL", "qos=normal", "mem-per-cpu=2G"),
    ]
    assert "module load python/3.12 || exit" in lines
    assert any(line.endswith("--interface ib1") for line in lines)


@pytest.mark.parametrize("name", ["generic", "infiniband", "whole-node"])
def test_bundled_profiles_are_valid(get_dry_run_lines, name):
    assert ("#SBATCH --mem=16896M" in get_dry_run_lines(read_site_template(name))) == (name == "generic")


def test_profile_with_interfaces_serves_detached_run(get_dry_run_lines):
    lines = get_dry_run_lines(read_site_template("infiniband"), detach=True)
    assert any(line.startswith("#SBATCH --array") for line in lines)


def test_generic_profile_lists_every_setting():
    assert set(re.findall(r"^(?:# )?(\w+) = ", read_site_template(), re.MULTILINE)) == set(Site.model_fields)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [
        ("90", 90),
        ("0:10", 1),
        ("5:30", 6),
        ("01:30:00", 90),
        ("1-2", 1560),
        ("1-0:05", 1445),
        ("2-00:01:00", 2881),
    ],
)
def test_parse_walltime_matches_sbatch(text, minutes):
    assert parse_walltime_seconds(text) == 60 * minutes


def test_parse_memory_uses_binary_units():
    assert {parse_memory_mib(text) for text in ("32G", "32GB", "32 GiB", "32768m", "0.03125T")} == {32768}


@pytest.mark.parametrize(
    ("raw_settings", "message"),
    [
        ({"walltime": "0"}, "walltime: must be a positive duration"),
        ({"walltime": "2h"}, "HH:MM:SS, but it is '2h'"),
        ({"memory": 32}, "with a unit"),
        ({"jobs": True}, "jobs: Input should be a valid integer"),
        ({"host": "0.0.0.0"}, "a single hostname"),
        ({"host": "a", "interface": "b"}, "not both"),
        ({"extra_directives": ["--wra=true"]}, "must not set --wrap"),
        ({"extra_directives": ["-C cpu"]}, "long sbatch option"),
        ({"skip_directives": ["job-name"]}, r"skip_directives\[1\]"),
        ({"partiton": "a"}, "did you mean 'partition'"),
        ({"kind": "local", "partition": "a"}, '`partition` applies only with `kind="slurm"`'),
        ({"kind": "local", "detach": True}, '`detach` applies only with `kind="slurm"`'),
        ({"kind": "local", "jobs": 50}, "`jobs` applies only with"),
        ({"kind": "local", "walltime": "00:30:00"}, "`walltime` applies only with"),
        ({"detach": True, "interface": "ib0"}, "`interface` has no effect with `detach=True`"),
        ({"kind": "scheduler"}, "`address` must be set together"),
    ],
)
def test_invalid_settings_are_rejected(raw_settings, message):
    with pytest.raises(InputError, match=message):
        validate_settings({"kind": "slurm"} | raw_settings, Cluster, source="")


@pytest.mark.parametrize("key", sorted(Site.model_fields.keys() - {"jobs", "cores"}))
@pytest.mark.parametrize("text", ["a\ntouch b", "1\n", "--qos=a\n#SBATCH --hold"])
def test_every_setting_rejects_line_breaks(key, text):
    for value in (text, [text], {"A": text}, {text: "a"}):
        with pytest.raises(InputError, match=key):
            validate_settings({"kind": "slurm", key: value}, Cluster, source="")


@pytest.mark.parametrize("run_directory", ["a\ntouch b", "100%", "a\\b"])
def test_unsupported_directory_names_are_rejected(get_dry_run_lines, run_directory):
    with pytest.raises(InputError, match=r"line break|rename the directory"):
        get_dry_run_lines(run_directory=run_directory)


@pytest.mark.slow
@settings(max_examples=20)
@given(SHELL_TEXT)
def test_shell_metacharacters_reach_program_unchanged(tmp_path_factory, text):
    script_directory = tmp_path_factory.mktemp("script")
    echo_program = script_directory / f"echo{text}"
    echo_program.write_text(
        f"#!{sys.executable} -S\nimport json, os, sys\nprint(json.dumps([os.environ['A'], *sys.argv[3:]]))"
    )
    echo_program.chmod(0o700)
    run_directory = Path("/runs", "a" + text.replace("\\", ""))
    work = squares.build_work(1, then=("status", text))
    cluster = Cluster(kind="slurm", detach=True, python=str(echo_program), environment={"A": text})
    array_arguments, follow_up_arguments = (
        json.loads(subprocess.check_output(["bash", "-c", script.text], cwd=script_directory))
        for script in build_detached_scripts(
            work, run_directory, build_plan(work, [range(1)], cluster), cluster
        )
    )
    assert array_arguments[:3] == [text, "element", str(run_directory)]
    assert follow_up_arguments == [text, "status", text]
