"""Progress reporting: a live bar on a terminal, and periodic log lines elsewhere."""

import math
import threading
import time
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from nuctl.jobs.plan import format_duration

MIN_LOG_INTERVAL_SECONDS = 5.0
MAX_LOG_INTERVAL_SECONDS = 300.0


class Progress:
    """A thread-safe counter of finished items that reports to `console`, or nowhere if that is None."""

    def __init__(self, total_count: int, done_count: int, noun: str, console: Console | None = None) -> None:
        self.total_count, self.done_count, self.noun = total_count, done_count, noun
        self._console = console or Console(quiet=True)
        self._job_summary = ""
        self._start_time = self._last_log_time = time.monotonic()
        self._first_result = (math.inf, done_count)  # the time and `done_count` after the first shard
        self._lock = threading.Lock()
        self._live_display: Live | None = None

    def __enter__(self) -> Self:
        if self._console.is_interactive and not self._console.quiet:
            self._live_display = Live(
                console=self._console, get_renderable=self._render_bar, transient=True, redirect_stdout=False
            )
            self._live_display.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live_display:
            self._live_display.stop()
        if self.done_count == self.total_count:
            elapsed = format_duration(time.monotonic() - self._start_time)
            self.log_message(f"{self.total_count:,} {self.noun} done in {elapsed}")

    def log_message(self, message: str) -> None:
        self._console.print(Text(message))

    def advance(self, item_count: int) -> None:
        """Add `item_count` to the number of finished items."""
        with self._lock:
            self.done_count += item_count
            # The rate is measured from the first result, to exclude the time spent in the queue.
            self._first_result = min(self._first_result, (time.monotonic(), self.done_count))
            self._log_status_if_due()

    def set_job_summary(self, summary: str) -> None:
        with self._lock:
            has_changed, self._job_summary = summary != self._job_summary, summary
            self._log_status_if_due(has_changed)

    def _format_status(self) -> str:
        fields = [f"{self.done_count:,}/{self.total_count:,} {self.noun}", self._job_summary]
        first_time, first_count = self._first_result
        if self.done_count > first_count:
            seconds_per_item = (time.monotonic() - first_time) / (self.done_count - first_count)
            remaining_seconds = (self.total_count - self.done_count) * seconds_per_item
            fields.append(f"about {format_duration(remaining_seconds)} left")
        return ", ".join(filter(None, fields))

    def _log_status_if_due(self, has_changed: bool = False) -> None:
        now = time.monotonic()
        interval = min(max(MIN_LOG_INTERVAL_SECONDS, (now - self._start_time) / 10), MAX_LOG_INTERVAL_SECONDS)
        is_due = has_changed or now - self._last_log_time > interval
        if is_due and not self._live_display and self.done_count < self.total_count:
            self._last_log_time = now
            self.log_message(self._format_status())

    def _render_bar(self) -> Table:
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(self.total_count, self.done_count, width=24), Text(self._format_status()))
        return grid
