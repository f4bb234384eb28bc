"""Runs nuctl's command line and the manual's shell blocks."""

import contextlib
import io
import re
import shlex
import subprocess
import sys

import pytest

from nuctl.cli import run_command

NUCTL_COMMAND_PATTERN = re.compile(r"^nuctl (.*)$", re.MULTILINE)


def run_in_process(*arguments, cwd, code=0):
    """Run one command in this process, check its exit code, and return it as a CompletedProcess."""
    arguments, stdout, stderr = list(map(str, arguments)), io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as exit_info,
    ):
        run_command(arguments)
    assert exit_info.value.code == code, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())


def run_in_subprocess(*arguments, cwd, code=0):
    """Run one command in a new process, for tests of signals, imports or the environment."""
    command = [sys.executable, "-m", "nuctl", *map(str, arguments)]
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=500)
    assert process.returncode == code, process.stderr
    assert "Traceback" not in process.stderr
    return process


def list_code_blocks(markdown, language):
    """Return the text of each code block of `language`."""
    return re.findall(rf"```{language}\n(.*?)```", markdown, re.DOTALL)


def extract_code(markdown, language):
    """Return the text of all code blocks of `language`, joined."""
    return "\n".join(list_code_blocks(markdown, language))


def run_shell_script(script, cwd):
    """Run nuctl's commands in this process and the other lines in bash. Return nuctl's stdout."""
    fragments, stdout = NUCTL_COMMAND_PATTERN.split(script.replace("\\\n", " ")), ""
    for index, fragment in enumerate(fragments):
        if index % 2:
            stdout += run_in_process(*shlex.split(fragment, comments=True), cwd=cwd).stdout
        elif fragment.strip():
            subprocess.run(["bash", "-ec", fragment], cwd=cwd, check=True)
    return stdout
