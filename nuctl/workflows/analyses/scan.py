"""A forecast's scan over designs: parsing `vary`, and distributing the designs over processes."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from itertools import batched
from typing import Any

from nuctl.analyses.forecast import Forecast, ForecastInputs, compute_forecast, concatenate_forecasts
from nuctl.arrays import ensure_list
from nuctl.errors import InputError, NuctlError
from nuctl.forking import count_available_forks, map_in_forks
from nuctl.formats.settings import format_inline_toml, parse_toml_value
from nuctl.jobs.processes import PROCESS_DIED_MESSAGE, count_default_cores, open_process_pool
from nuctl.memoization import enable_memoization
from nuctl.workflows.common import is_path

MIN_DESIGNS_PER_PROCESS = 50  # with fewer, starting a process takes longer than it saves
DESIGNS_PER_TASK = 10


def parse_scan(vary: Mapping[str, Iterable[Any]] | Sequence[str]) -> dict[str, list[str]]:
    """Return the values of each scanned setting, as TOML text."""
    items = list(vary.items()) if isinstance(vary, Mapping) else list(map(_parse_item, ensure_list(vary)))
    keys = [key.lower() for key, _ in items]
    if duplicate_keys := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"`vary` names {duplicate_keys[0]} twice")
    for key, values in items:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"`vary`: {key} is {values!r}, but must be a list of values")
    return {key: list(map(_format_value, values)) for key, values in items}


def compute_scan(inputs: ForecastInputs, designs: list[dict[str, str]], core_count: int | None) -> Forecast:
    """Return the forecast of all `designs`, using up to `core_count` processes if there are many."""
    max_process_count = len(designs) // MIN_DESIGNS_PER_PROCESS
    if core_count == 1 or max_process_count < 2:
        return _compute_batch(inputs, designs)
    if (process_count := min(core_count or count_default_cores(), max_process_count)) == 1:
        return _compute_batch(inputs, designs)
    batches = list(map(list, batched(designs, DESIGNS_PER_TASK, strict=False)))
    if process_count <= count_available_forks():
        return concatenate_forecasts(map_in_forks(partial(_compute_batch, inputs), batches, process_count))
    try:
        with open_process_pool(process_count) as pool:
            futures = [pool.submit(_compute_batch, inputs, batch) for batch in batches]
            return concatenate_forecasts([future.result() for future in futures])
    except BrokenExecutor as error:
        raise NuctlError(f"{PROCESS_DIED_MESSAGE}; run the command again with fewer `cores`") from error


def _compute_batch(inputs: ForecastInputs, designs: list[dict[str, str]]) -> Forecast:
    """Return the forecast of `designs`, which share the steps that their differences do not affect."""
    with enable_memoization():
        return compute_forecast(inputs, designs)


def _parse_item(text: str) -> tuple[str, Iterable[Any]]:
    """Split KEY=a,b,c into the key and its values."""
    key, separator, values_text = map(str.strip, str(text).partition("="))
    if not separator:
        raise InputError(f"`vary` is '{text}', but must be KEY=a,b,c, such as binning.bins=6,12,24")
    values = parse_toml_value(f"[{values_text}]")
    # The text is not valid TOML if a shell has removed the quotes of strings.
    return key, values if isinstance(values, list) else map(str.strip, values_text.split(","))


def _format_value(value: Any) -> str:
    """Return `value`, which may be a path or a NumPy value, as TOML text."""
    if is_path(value):
        return format_inline_toml(str(value))
    return format_inline_toml(value.tolist() if hasattr(value, "tolist") else value)
