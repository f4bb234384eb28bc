"""Gives the reason for `requires-python`, which installers do not show. See pyproject.toml for the rest."""

import sys

from setuptools import setup

if sys.version_info[:2] != (3, 14):
    sys.exit(
        "nuctl requires Python 3.14, the latest for which TensorFlow has a build, but this is Python "
        f"{sys.version.split()[0]}. In the clone, `uv tool install --python 3.14 .` gets both."
    )

setup()
