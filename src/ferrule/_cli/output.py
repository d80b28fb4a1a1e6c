"""Units, tables and the progress bar."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

Report = dict[str, Any]
_BAR_WIDTH = 30


def show(report: Report, as_json: bool, describe: Callable[[Report], Iterable[str]]) -> None:
    print(json.dumps(report, indent=2) if as_json else "\n".join(describe(report)))


def size_text(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def time_text(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("us", "ms", "s"))


def bandwidth_text(bytes_per_second: float) -> str:
    return _scaled(bytes_per_second / 1e3, ("kB/s", "MB/s", "GB/s"))


def _scaled(value: float, units: Sequence[str]) -> str:
    if value >= 999.5 and len(units) > 1:
        return _scaled(value / 1000, units[1:])
    decimals = 2 if value < 9.995 else 1 if value < 99.95 else 0
    return f"{value:.{decimals}f} {units[0]}"


def table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    """The first column is aligned left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        yield "   ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])


class Progress:
    """A bar on standard error, if that is a terminal. It leaves nothing behind."""

    def __init__(self, total: int) -> None:
        self._total = total

    def show(self, done: int, label: str) -> None:
        filled = _BAR_WIDTH * done // self._total
        self._draw(f"[{'#' * filled:<{_BAR_WIDTH}}] {100 * done // self._total:3}%  {label}")

    def _draw(self, line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")
