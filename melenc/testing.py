"""For the test suite of another backend."""

import warnings
from typing import Any

from .oracle.comparison import compare
from .oracle.report import Report


def assert_matches(model: Any, mel: Any, taps: Any, **options: Any) -> Report:
    """`melenc.compare` with the same arguments, raising AssertionError with the whole report unless it passes.

    A pass on too few taps to judge is a warning, which pytest lists.
    """
    __tracebackhide__ = True
    report = compare(model, mel, taps, **options)
    if not report.ok:
        raise AssertionError(f"{report.verdict}\n\n{report}")
    if not report.conclusive:
        warnings.warn(report.warnings[0], stacklevel=2)
    return report
