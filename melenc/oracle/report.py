"""What a comparison found, as objects, as JSON and as text."""

import json
import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from .errors import Error, Tolerance
from .page import render
from .ranges import Range
from .tables import as_text, error_tables, range_table

FORMAT_VERSION = 1
KEYS_SHOWN = 20


@dataclass(frozen=True)
class TapResult:
    name: str
    key: str  # the backend's name for it
    dtype: str
    since: str  # the backend's previous tap, or "mel"
    blocks: int  # how many blocks end between the two
    cumulative: Error
    local: Error
    cumulative_tolerance: Tolerance
    local_tolerance: Tolerance

    @property
    def status(self) -> str:
        """It is "bad" if the local error is over its limit, "drifted" if only the cumulative one is, or else "ok"."""
        if self.local_tolerance.used_by(self.local) > 1:
            return "bad"
        return "drifted" if self.cumulative_tolerance.used_by(self.cumulative) > 1 else "ok"

    @property
    def ok(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True, repr=False)
class Report:
    expect: str
    seconds: float  # the length of the input
    taps: list[TapResult]
    cause: str | None
    detail: str | None  # the form of the cause that fits
    conclusive: bool  # False when the taps are too few to judge
    warnings: list[str]
    ignored: list[str]
    ranges: list[Range]

    @property
    def first_bad(self) -> str | None:
        return next((tap.name for tap in self.taps if not tap.ok), None)

    @property
    def ok(self) -> bool:
        return self.first_bad is None

    def __bool__(self) -> bool:
        return self.ok  # or `assert compare(...)` would always pass

    def __getitem__(self, name: str) -> TapResult:
        return {tap.name: tap for tap in self.taps}[name]

    def __repr__(self) -> str:
        return f"<melenc.Report {self.verdict}>"

    def __str__(self) -> str:
        notes = [f"Warning: {warning}" for warning in self.warnings]
        if self.ignored:
            more = f" and {len(self.ignored) - KEYS_SHOWN} more" if self.ignored[KEYS_SHOWN:] else ""
            notes.append(f"Ignored keys: {', '.join(map(repr, self.ignored[:KEYS_SHOWN]))}{more}")
        ranges = range_table([tap for tap in self.ranges if any(tap.name == result.name for result in self.taps)])
        return "\n\n".join(
            [*map(as_text, (ranges, *error_tables(self.taps).values())), "\n".join([*notes, self.verdict])]
        )

    @property
    def verdict(self) -> str:
        if self.ok:
            count = f"{len(self.taps)} taps are" if len(self.taps) > 1 else f"{self.taps[0].name} is"
            doubt = "" if self.conclusive else ", but the taps are too few to judge"
            return f"PASS: {count} within {self.expect} rounding{doubt}."
        cause = f"Cause: {self.cause} ({self.detail})." if self.cause else "No cause was found."
        return f"FAIL: the first tap beyond {self.expect} rounding is {self.first_bad}. {cause}"

    def to_json(self) -> str:
        """Strict JSON: a figure that is not finite is null."""
        summary = {"format_version": FORMAT_VERSION, "ok": self.ok, "first_bad": self.first_bad}
        return json.dumps(summary | _plain(self), indent=1, allow_nan=False)

    def to_html(self, title: str = "melenc compare") -> str:
        """One page that needs no other file."""
        return render(self, title)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        status = {"status": value.status} if isinstance(value, TapResult) else {}
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value) if item.repr} | status
    if isinstance(value, list):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
