"""The code in the manual runs, its links resolve, and its generated parts are current."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from command_line import extract_code, run_shell_script

from nuctl import api
from nuctl.cli import app


def run_page(page, directory):
    """Run the shell blocks of `page` in `directory`, and return nuctl's stdout."""
    return run_shell_script(extract_code(page.read_text(), "sh"), directory)


@pytest.mark.slow
def test_readme_commands_run(checkout, tmp_path, monkeypatch):
    """Use a real shell, which also tests the installed `nuctl` executable."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script = extract_code((checkout / "README.md").read_text(), "sh")
    assert "Yields from 2 to 8 MeV" in subprocess.check_output(
        ["bash", "-ec", script], cwd=tmp_path, text=True
    )


@pytest.mark.slow
def test_tutorial_finds_bump_and_lists_all_figures(checkout, tmp_path):
    shutil.copytree(checkout / "examples", tmp_path / "examples")
    stdout_text = run_page(checkout / "docs/tutorial.md", tmp_path)
    comparison_text = stdout_text.partition("Against the flux model")[2]
    bump_significance = re.search(r"U235 .* σ .* ([\d.]+) σ", comparison_text)[1]
    assert float(bump_significance) > 4
    figures = re.findall(
        r"`(\w+)`(?=[^|\n]* \| [A-Z])", (checkout / "docs/tutorial.md").read_text().partition("| Figure |")[2]
    )
    assert sorted(figures) == sorted(path.stem for path in tmp_path.glob("bands-figures/*.png"))


@pytest.mark.slow
def test_own_data_page_commands_run(checkout, tmp_path):
    run_page(checkout / "docs/own-data.md", tmp_path)
    assert api.load(tmp_path / "table-bands.h5").quality.dof == 1
    assert api.info(tmp_path / "measured.h5").arrays["counts"]["shape"] == "73 × 1 × 24"


def test_api_page_code_runs_and_lists_all_names(checkout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(extract_code((checkout / "docs/api.md").read_text(), "python"), namespace := {})
    deficit = namespace["comparison"].deficit
    assert deficit.value == pytest.approx(0.08, abs=3 * deficit.sigma)
    page = (checkout / "docs/api.md").read_text()
    assert [name for name in api.__all__ if name not in page] == []


def test_generated_pages_are_current(checkout):
    for path, text in runpy.run_path(checkout / "docs/generate.py")["render_pages"]().items():
        assert path.read_text() == text, "run python docs/generate.py"


def test_links_and_anchors_resolve(checkout):
    for page in (checkout / "README.md", *checkout.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target_path = page.parent / target if target else page
            assert target_path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text().lower())
                assert anchor in [
                    re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
                ], f"{page.name}: {anchor}"


def test_every_command_has_example_and_manual_entry(checkout):
    commands, page_text = typer.main.get_command(app).commands, (checkout / "docs/commands.md").read_text()
    assert [name for name in commands if f"`{name}`" not in page_text] == []
    for name, command in (commands | commands["yields"].commands).items():
        assert name == "yields" or re.search(
            rf"nuctl (yields )?{name}", f"{command.help} {command.epilog}"
        ), name
