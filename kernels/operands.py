"""The two operands of a register tile, and how float32 values are packed into them.

A product is summed in blocks along its depth. Within a block each row and each column has one scale, and the
values lie in 32-bit words, `format` values to a word, `steps = depth // format` words deep:

    strip block   | LINE words: a scale per row | LANES steps of row 0 | ... of row STRIP - 1 | the next LANES steps ...
    panel block   | PANEL scales | PANEL starting sums | step 0: PANEL words | step 1 | ... |

Word i of each run of LANES words holds values i, i + LANES, ... of the run. Any order serves while both operands
agree, and this one needs no shuffles. A block's depth is therefore a multiple of GRAIN.

int16 blocks are scaled by length, so that by Cauchy-Schwarz no 32-bit sum can overflow. int8 rows are unsigned,
128 above their value; the starting sums take that out again.
"""

from .isa import LANES, PANEL, STRIP, Format
from .memory import LINE, load, load_words, store
from .native import Floats, inline, round_up
from .vector import Vector, Words, absolute, bits, first_lane, max_across, maximum, splat, sqrt, sum_across, to_float

FLOAT32, INT16, INT8 = (int(format) for format in Format)
GRAIN = 64
PANEL_HEADER = 2 * PANEL

LONGEST_INT16_BLOCK = 46320  # sqrt(2 ** 31), less what rounding 1024 values can add
SMALLEST_PEAK = 1e-15  # below this, squares underflow; such blocks are as good as zero
# Adding 2 ** 23 to a float32 in [0, 2 ** 23) rounds it and leaves the integer in the low bits.
ROUNDER, ROUNDER_BITS = 2.0**23, 0x4B000000
INT16_SIGNS, INT8_SIGNS = 0x80008000, 0x80808080


@inline
def steps_of(format: int, depth: int) -> int:
    return depth >> (format >> 1)  # depth // format, without a division


@inline
def strip_block_words(format: int, depth: int) -> int:
    return round_up(LINE + STRIP * steps_of(format, depth), LINE)


@inline
def panel_block_words(format: int, depth: int) -> int:
    return PANEL_HEADER + PANEL * steps_of(format, depth)


@inline
def strip_row(block: Floats, row: int) -> Floats:
    """A row's first LANES steps. Those from step s on lie s * STRIP further."""
    return block + LINE + row * LANES


@inline
def join_int16(a: Vector, b: Vector, gain: Vector) -> Words:
    """Two registers times `gain`, rounded, as signed halves of each word."""
    shift = ROUNDER + 32768
    return (bits(a * gain + shift) + (bits(b * gain + shift) << 16) + -ROUNDER_BITS) ^ INT16_SIGNS


@inline
def join_uint8(a: Vector, b: Vector, c: Vector, d: Vector, gain: Vector, zero: float) -> Words:
    """Four registers times `gain` plus `zero`, rounded, as unsigned bytes of each word."""
    shift = ROUNDER + zero
    low = bits(a * gain + shift) + (bits(b * gain + shift) << 8)
    high = (bits(c * gain + shift) << 16) + (bits(d * gain + shift) << 24)
    return low + high + -ROUNDER_BITS


@inline
def signed_byte(words: Words, index: int) -> Words:
    return (words << (24 - 8 * index)) >> 24


@inline
def _join(format: int, values: Floats, apart: int, gain: Vector) -> Words:
    if format == INT16:
        return join_int16(load(values), load(values + apart), gain)
    a, b, c, d = load(values), load(values + apart), load(values + 2 * apart), load(values + 3 * apart)
    return join_uint8(a, b, c, d, gain, 128.0)


@inline
def _extent(values: Floats, count: int, apart: int) -> tuple[Vector, Vector]:
    """Lane by lane, the largest magnitude and the sum of squares of `count` registers (an even number)."""
    peak, energy = splat(SMALLEST_PEAK), splat(0.0)
    for i in range(0, count, 2):
        a, b = load(values + i * apart), load(values + (i + 1) * apart)
        peak = maximum(peak, maximum(absolute(a), absolute(b)))
        energy += a * a + b * b
    return peak, energy


@inline
def int16_unit(peak: Vector, energy: Vector) -> Vector:
    return maximum(peak * (1 / 32766), sqrt(energy) * (1 / LONGEST_INT16_BLOCK))


@inline
def pack_row(format: int, block: Floats, row: int, values: Floats, depth: int) -> None:
    """`depth` values into one row of a strip block."""
    steps = steps_of(format, depth)
    out = strip_row(block, row)
    if format == FLOAT32:
        for i in range(0, depth, LANES):
            store(out + i * STRIP, load(values + i))
        return
    peak, energy = _extent(values, depth // LANES, LANES)
    peak = max_across(peak)
    unit = int16_unit(peak, sum_across(energy)) if format == INT16 else peak * (1 / 127)
    block[row] = first_lane(unit)
    gain = 1.0 / unit
    for step in range(0, steps, LANES):
        store(out + step * STRIP, _join(format, values + step * format, LANES, gain))


@inline
def first_depth(format: int, step: int) -> int:
    """The depth of the first value in a step's words; the others follow LANES apart."""
    return (step & -LANES) * format + (step & (LANES - 1))


@inline
def pack_panel(format: int, block: Floats, values: Floats, depth: int, row_zero: int) -> None:
    """(depth, PANEL) values into a panel block. `row_zero` is how the int8 rows that will meet it write 0."""
    out = block + PANEL_HEADER
    if format == FLOAT32:
        for i in range(0, depth * PANEL, LANES):
            store(out + i, load(values + i))
        return
    for column in range(0, PANEL, LANES):
        peak, energy = _extent(values + column, depth, PANEL)
        unit = int16_unit(peak, energy) if format == INT16 else peak * (1 / 127)
        gain, total = 1.0 / unit, bits(splat(0.0))
        for step in range(steps_of(format, depth)):
            words = _join(format, values + first_depth(format, step) * PANEL + column, LANES * PANEL, gain)
            if format == INT8:
                words ^= INT8_SIGNS
                total += signed_byte(words, 0) + signed_byte(words, 1) + signed_byte(words, 2) + signed_byte(words, 3)
            store(out + step * PANEL + column, words)
        store(block + column, unit)
        store(block + PANEL + column, total * -row_zero)


@inline
def unpack_int8_grain(values: Floats, block: Floats, start: int) -> None:
    """Depths `start` to `start + GRAIN` of an int8 panel block, as (GRAIN, PANEL) float32."""
    source = block + PANEL_HEADER + start // INT8 * PANEL
    for column in range(0, PANEL, LANES):
        unit = load(block + column)
        for step in range(GRAIN // INT8):
            words = load_words(source + step * PANEL + column)
            for index in range(INT8):
                depth = first_depth(INT8, step) + index * LANES
                store(values + depth * PANEL + column, to_float(signed_byte(words, index)) * unit)


@inline
def int8_as_int16(out: Floats, block: Floats, start: int, depth: int) -> None:
    """Depths `start` to `start + depth` of an int8 panel block, as an int16 one with the same integers and scales."""
    for column in range(0, PANEL, LANES):
        store(out + column, load(block + column))
    for step in range(depth // INT8):
        source = block + PANEL_HEADER + (start // INT8 + step) * PANEL
        place = out + PANEL_HEADER + (step + (step & -LANES)) * PANEL
        for column in range(0, PANEL, LANES):
            words = load_words(source + column)
            for half in range(2):
                low, high = signed_byte(words, 2 * half), signed_byte(words, 2 * half + 1)
                store(place + half * LANES * PANEL + column, (low + 0x8000 + (high << 16)) ^ 0x8000)
