"""A precision is a policy: it chooses each product's operand format from where the product sits."""

from collections.abc import Callable
from typing import NamedTuple

from ...kernels.isa import ISA, Format
from ..plan import Site


class Arithmetic(NamedTuple):
    """How to run one product."""

    format: Format
    block: int  # the most values summed under one scale; in attention, the keys in a block
    centred: bool = False  # take the mean over time out of the input before rounding it

    def supported(self) -> "Arithmetic":
        """The same, in the narrowest format that the instruction set has and that is at least as wide."""
        return self._replace(format=max(format for format in ISA.formats if format <= self.format))


FLOAT32 = Arithmetic(Format.FLOAT32, 256)

# The flag says whether the plan allows centring. Weights are stored once, in the form that it asks for with centring.
Policy = Callable[[Site, bool], Arithmetic]


# An encoder with more blocks than this amplifies rounding several times as much as a shallow one.
DEEP = 12
# With this few blocks a 16-bit runtime gathers little error, and int8 needs finer scales to stay below it.
SHALLOW = 6


def _is_early(site: Site, share: float) -> bool:
    """Whether a site is in the stem or the first blocks, where rounding does the most harm."""
    return site.block < max(1, int(site.blocks * share))


def accurate(site: Site, centring: bool) -> Arithmetic:
    """float32 for the first eighth, then centred int16 wherever that leaves a wide margin below 1e-3."""
    if not centring or _is_early(site, 1 / 8):
        return FLOAT32
    if site.blocks <= DEEP:
        return Arithmetic(Format.INT16, 256 if site.role == "attention" else 128, centred=True)
    # For the time saved, the MLP adds the least error and attention the most.
    if site.role in ("up", "down") or (site.role == "qkv" and not _is_early(site, 1 / 2)):
        return Arithmetic(Format.INT16, 64, centred=True)
    return FLOAT32


def fast(site: Site, centring: bool) -> Arithmetic:
    """int16 for the first sixteenth, then rotated int8."""
    if site.role == "attention" and not centring:
        return FLOAT32  # integer values share a scale across keys, so a later frame would alter an earlier one
    is_shallow = site.blocks <= SHALLOW
    # In a shallow encoder few blocks follow to amplify the first MLP's rounding, and it is much of the time.
    if _is_early(site, 1 / 16) and not (is_shallow and site.role == "down"):
        return Arithmetic(Format.INT16, 256, centring)
    if not centring:
        return Arithmetic(Format.INT16, 128)  # on int8 weights; uncentred int8 rows would err more than bf16
    return Arithmetic(Format.INT8, 128 if is_shallow and site.role != "attention" else 256, centred=True)


POLICIES: dict[str, Policy] = {"accurate": accurate, "fast": fast}
