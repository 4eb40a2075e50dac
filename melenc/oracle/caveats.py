"""What a verdict leaves open, in words."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from .report import TapResult
from .rounding import FORMATS

SUBTLE_MISTAKE = 1e-3  # about what the wrong GELU costs; a wider tolerance hides it
FRAMES_APART = 3  # the nearest mel frames whose windows share no samples
LEAST_LIKENESS = 0.2  # their correlation: 0.5 to 0.9 in speech, 0 in noise
FEWEST_FRAMES = 30


def too_few_taps(results: Sequence[TapResult], has_output: bool) -> list[str]:
    gaps = [tap for tap in results if tap.blocks > 1 and tap.ok and tap.local_tolerance.median_frame > SUBTLE_MISTAKE]
    reasons = []
    if gaps:
        gap = max(gaps, key=lambda tap: tap.blocks)
        reasons.append(
            f"Too few taps to judge: the rounding of the {gap.blocks} blocks from {gap.since} to {gap.name} may reach "
            f"{gap.local_tolerance.median_frame:.1%}, which can hide a mistake. Dump every block."
        )
    if not has_output:
        reasons.append(f"Too few taps to judge the whole model: nothing after {results[-1].name} was compared.")
    return reasons


def of_input(mel: np.ndarray) -> Iterator[str]:
    sounding = mel[:, np.ptp(mel, axis=0) > 0].astype(np.float64)  # padding is flat
    if sounding.size == 0:
        yield "The input is silence or a constant, which hides most rounding and some mistakes. Use real speech."
    elif sounding.shape[1] >= FEWEST_FRAMES:
        sounding -= np.median(sounding, axis=1, keepdims=True)
        if np.vdot(sounding[:, FRAMES_APART:], sounding[:, :-FRAMES_APART]) <= LEAST_LIKENESS * np.vdot(
            sounding, sounding
        ):
            yield "The input is noise, which hides most rounding and some mistakes. Use real speech."


def of_taps(results: Sequence[TapResult], expect: str, is_literal: bool) -> Iterator[str]:
    bad = next((tap for tap in results if not tap.ok), None)
    if bad is None:
        return
    if not math.isfinite(bad.local.largest_difference):
        yield f"{bad.name} holds NaN or infinity, as in frame {bad.local.worst_frame}."
    if bad.dtype in FORMATS and FORMATS[bad.dtype].bits < FORMATS[expect].bits:
        yield f"{bad.name} was given as {bad.dtype}, which is too coarse for expect={expect}."
    if bad.blocks > 1:
        yield f"The fault lies in the {bad.blocks} blocks from {bad.since} to {bad.name}; more taps would say where."
    if is_literal:
        yield "No cause was sought: that takes a dump of taps alone, without the program's other variables."
