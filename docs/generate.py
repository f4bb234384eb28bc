"""Regenerate everything after MARKER on the manual's reference pages: `python docs/generate.py`."""

import importlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import nuctl
from nuctl.cli.reference import format_option_reference
from nuctl.decomposition.storage import build_run_format
from nuctl.formats.hdf5 import ArraySpec, Format
from nuctl.formats.toml_writer import format_commented_toml
from nuctl.reactor.experiment import Experiment

MARKER = "<!-- generated -->\n"
# Several kinds of file contain these HDF5 groups, so they are tabulated once.
SHARED_GROUPS = ("transfer/", "priors/", "reference/", "truth/")
# These kinds repeat most arrays of the posterior, so their tables list only the others.
KINDS_BASED_ON_POSTERIOR = ("yield folds", "yield run", "yield validation")


def iter_declared_formats() -> Iterator[Format]:
    """Yield each Format that is a module constant or a class attribute FORMAT, except in migrations."""
    package_directory = Path(nuctl.__file__).parent
    for path in sorted(package_directory.rglob("*.py")):
        module_path = path.relative_to(package_directory.parent).with_suffix("")
        # Only modules that declare a format are imported, because some others load TensorFlow.
        if "migrations" in module_path.parts or not re.search(r"= Format\(", path.read_text("utf-8")):
            continue
        for value in vars(importlib.import_module(".".join(module_path.parts))).values():
            candidate = getattr(value, "FORMAT", None) if isinstance(value, type) else value
            if isinstance(candidate, Format):
                yield candidate


def collect_formats() -> dict[str, Format]:
    """Map each kind of file to its Format. A partial declaration, as for a reader of a subset, is dropped."""
    formats = [*iter_declared_formats(), build_run_format([{"kind": "counts", "group": ""}])]
    formats.sort(key=lambda file_format: (file_format.kind, len(file_format.entries)))
    return {file_format.kind: file_format for file_format in formats}


def format_array_table(entries: Mapping[str, ArraySpec]) -> str:
    return Format("", (0, 0), entries).format_markdown_table()


def format_file_section(file_format: Format, posterior: Format) -> str:
    """Return the section of `file_format`, with links for the arrays that other sections tabulate."""
    introduction = "Format {}.{}.".format(*file_format.version)
    groups = [group for group in SHARED_GROUPS if any(key.startswith(group) for key in file_format.entries)]
    if groups:
        introduction += f" With the [shared groups](#shared-groups) `{'`, `'.join(groups)}`."
    inherited = posterior.entries if file_format.kind in KINDS_BASED_ON_POSTERIOR else {}
    inherited_keys = [key for key, spec in file_format.entries.items() if inherited.get(key) == spec]
    if inherited_keys:
        introduction += (
            f" With these arrays of the [posterior](#yield-posterior): `{'`, `'.join(inherited_keys)}`."
        )
    entries = {
        key: spec
        for key, spec in file_format.entries.items()
        if not key.startswith(SHARED_GROUPS) and key not in inherited_keys
    }
    table = format_array_table(entries)
    return f"### {file_format.kind.capitalize()}\n\n{introduction}\n\n{table}\n"


def format_dataset_group_section() -> str:
    """Return the section on the group of one dataset in a run, with a table of yields as the example."""
    group = "data1/"
    entries = {
        key: spec._replace(axes=spec.axes.replace(group, ""))
        for key, spec in build_run_format([{"kind": "table", "group": group}]).entries.items()
        if key.startswith(group) and not key.removeprefix(group).startswith(SHARED_GROUPS)
    }
    introduction = (
        "Each group has its own `reference/` and its own axes. For counts, `samples/` and `operation/` "
        "replace the arrays\nof a table of yields, which are shown here."
    )
    return f"### Dataset groups of a run\n\n{introduction}\n\n{format_array_table(entries)}\n"


def render_format_reference() -> str:
    """Return the array tables of all kinds of file, as Markdown."""
    formats = collect_formats()
    shared_entries = {
        key: spec
        for group in SHARED_GROUPS
        for file_format in formats.values()
        for key, spec in file_format.entries.items()
        if key.startswith(group)
    }
    sections = [
        format_file_section(file_format, formats["yield posterior"]) for file_format in formats.values()
    ]
    shared_section = f"### Shared groups\n\n{format_array_table(shared_entries)}\n"
    return "\n".join([*sections, format_dataset_group_section(), shared_section])


def render_pages() -> dict[Path, str]:
    """Map the path of each reference page to its full text, with the generated part up to date."""
    generated_parts = {
        "commands.md": format_option_reference(),
        "formats.md": render_format_reference(),
        "settings.md": f"```toml\n{format_commented_toml(Experiment())}```\n",
    }
    pages = {}
    for name, generated_part in generated_parts.items():
        path = Path(__file__).with_name(name)
        handwritten_part = path.read_text("utf-8").partition(MARKER)[0]
        pages[path] = f"{handwritten_part}{MARKER}\n{generated_part}"
    return pages


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, "utf-8")
