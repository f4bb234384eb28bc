"""Imports are accelerated without a lasting effect on a process that nuctl shares with its user."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, sys
from nuctl.heavy_imports import accelerate_imports, mark_process_dedicated
if {is_dedicated}:
    mark_process_dedicated()
initial_freeze_count = gc.get_freeze_count()
with accelerate_imports("colorsys"):
    try:
        import colorsys
    except ImportError:
        colorsys = None
    print(gc.isenabled(), colorsys is None)
import colorsys
print(gc.isenabled(), gc.get_freeze_count() > initial_freeze_count)
"""


@pytest.mark.parametrize("is_dedicated", [False, True])
def test_modules_are_blocked_and_frozen_only_in_a_dedicated_process(is_dedicated):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT.format(is_dedicated=is_dedicated)], text=True
    )
    assert output.split() == ["False", str(is_dedicated), "True", str(is_dedicated)]
