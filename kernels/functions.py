"""exp, GELU and tanh on vectors. The coefficients are minimax fits, lowest power first."""

from .native import inline
from .vector import Vector, absolute, fraction, maximum, minimum, scale, splat, where_negative

LOG2_E = 1.4426950408889634

# 2 ** f on [0, 1], exact at both ends. Their relative errors are 9e-8, 3e-6 and 1e-4.
EXP2_FOR_FLOAT32 = (1.0, 0.693151739, 0.240159271, 0.055818676, 0.00899099508, 0.00187931863)
EXP2_FOR_INT16 = (1.0, 0.693032121, 0.241379763, 0.0520323689, 0.0135557471)
EXP2_FOR_INT8 = (1.0, 0.695424349, 0.226307682, 0.0782679696)

# log2 of the normal distribution's tail beyond 0 <= a <= TAIL_END, fitted so that GELU errs by 1.4e-7 and by 1e-4.
LOG2_TAIL = (-1.0, -1.15113302, -0.458980882, -0.0531334497, 0.00790256598, -0.00071558169, 2.70258404e-05)
LOG2_TAIL_FOR_INT8 = (-1.0, -1.14291632, -0.485159645, -0.0286905559)
TAIL_END = 8.0


@inline
def polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    degree = len(coefficients) - 1
    total = splat(coefficients[degree])
    for i in range(degree):
        total = total * x + coefficients[degree - 1 - i]
    return total


@inline
def exp2(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    """2 ** x for x <= 0."""
    return scale(polynomial(fraction(x), coefficients), x)


@inline
def gelu(x: Vector, for_int8: bool) -> Vector:
    """x Φ(x), the erf form, as max(x, 0) - |x| Φ(-|x|): one formula for both signs."""
    distance = minimum(absolute(x), TAIL_END)
    if for_int8:
        tail = exp2(polynomial(distance, LOG2_TAIL_FOR_INT8), EXP2_FOR_INT8)
    else:
        tail = exp2(polynomial(distance, LOG2_TAIL), EXP2_FOR_FLOAT32)
    return maximum(0.0, x) - distance * tail


@inline
def soft_clip(x: Vector, limit: float) -> Vector:
    """limit * tanh(x / limit). Near zero the exponential form cancels, so Taylor's series takes over."""
    ratio = absolute(x) / limit
    decay = exp2(ratio * (-2 * LOG2_E), EXP2_FOR_FLOAT32)
    series = ratio * polynomial(ratio * ratio, (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    size = where_negative(ratio - 0.3, series, (1.0 - decay) / (1.0 + decay)) * limit
    return where_negative(x, 0.0 - size, size)
