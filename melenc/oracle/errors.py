"""How far one array is from another, and how far it may be."""

import math
from dataclasses import dataclass, field

import numpy as np

# In the blocks, a few frames amplify rounding many times over, so correct runs differ in their overall error.
# The median frame is therefore held to a format's margin, and the whole tap to this many times that.
OVERALL_SLACK = 3
FINEST_ERROR = 2.0**-25  # float32's own rounding; an exact simulation must not make the tolerance zero


@dataclass(frozen=True)
class Error:
    """A tap's distance from a reference. Figures are infinite where the tap is not finite."""

    relative: float  # ‖y − r‖ / ‖r‖
    median_frame: float  # the median of the same, frame by frame
    snr_db: float
    largest_difference: float
    worst_frame: int  # the frame that adds most to `relative`
    worst_time: float | None  # its start in seconds; None for a value with no time axis
    by_frame: np.ndarray = field(repr=False, compare=False)  # each frame's relative error


@dataclass(frozen=True)
class Tolerance:
    relative: float
    median_frame: float

    def used_by(self, error: Error) -> float:
        """The share of the tolerance that an error takes; above 1, it fails."""
        return max(_ratio(error.relative, self.relative), _ratio(error.median_frame, self.median_frame))


def _ratio(part: float, whole: float) -> float:
    return part / whole if math.isfinite(part) and math.isfinite(whole) else math.inf


def tolerance_from(simulated: Error, margin: float, amplified: bool = True) -> Tolerance:
    overall, median = max(simulated.relative, FINEST_ERROR), max(simulated.median_frame, FINEST_ERROR)
    return Tolerance(overall * margin * (OVERALL_SLACK if amplified else 1), median * margin)


def measure(value: np.ndarray, reference: np.ndarray, time_axis: int | None, seconds: float) -> Error:
    """`seconds` is the length of the input."""
    difference = np.subtract(_frames(value, time_axis), reference := _frames(reference, time_axis), dtype=np.float64)
    lost, energy = (np.einsum("ij,ij->i", x, x, dtype=np.float64) for x in (difference, reference))
    lost[np.isnan(lost)] = np.inf
    energy = np.maximum(energy, np.finfo(np.float32).tiny)
    relative, by_frame = math.sqrt(lost.sum() / energy.sum()), np.sqrt(lost / energy)
    largest, worst = float(max(difference.max(), -difference.min())), int(lost.argmax())
    return Error(
        relative,
        float(np.median(by_frame)),
        -20 * math.log10(relative) if relative else math.inf,
        math.inf if math.isnan(largest) else largest,
        worst,
        None if time_axis is None else round(worst * seconds / len(lost), 2),
        by_frame,
    )


def _frames(x: np.ndarray, time_axis: int | None) -> np.ndarray:
    return x.reshape(1, -1) if time_axis is None else np.moveaxis(x, time_axis, 0).reshape(x.shape[time_axis], -1)
