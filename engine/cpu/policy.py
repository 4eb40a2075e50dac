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


FLOAT32 = Arithmetic(Format.FLOAT32, 128)

# The flag says whether the plan allows centring. Weights are stored once, so whether a site is int8 ignores it.
Policy = Callable[[Site, bool], Arithmetic]


def accurate(site: Site, centring: bool) -> Arithmetic:
    if not centring or site.block < site.blocks * 0.3:
        return FLOAT32._replace(block=256) if site.role == "attention" else FLOAT32
    return Arithmetic(Format.INT16, 256 if site.role == "attention" else 64, centred=True)


def fast(site: Site, centring: bool) -> Arithmetic:
    if site.role == "attention" and not centring:
        return FLOAT32  # integer values share a scale across keys, so a later frame would alter an earlier one
    if site.block < max(1, site.blocks // 10):
        return Arithmetic(Format.INT16, 256, centring)
    return Arithmetic(Format.INT8, 256 if site.role == "attention" else 640, centring)


POLICIES: dict[str, Policy] = {"accurate": accurate, "fast": fast}
