"""exp and GELU on vectors. The coefficients are minimax fits, lowest power first."""

from .native import inline
from .vector import Vector, absolute, fraction, maximum, scale, splat

# 2 ** f on [0, 1], exact at both ends. Their relative errors are 9e-8, 3e-6 and 1e-4.
EXP2_FOR_FLOAT32 = (1.0, 0.693151739, 0.240159271, 0.055818676, 0.00899099508, 0.00187931863)
EXP2_FOR_INT16 = (1.0, 0.693032121, 0.241379763, 0.0520323689, 0.0135557471)
EXP2_FOR_INT8 = (1.0, 0.695424349, 0.226307682, 0.0782679696)

# log2 of the normal distribution's tail beyond a >= 0, fitted so that GELU errs by at most 7e-7.
# It keeps falling past the fitted range, so large arguments need no clamp.
LOG2_NORMAL_TAIL = (-1.0, -1.15104016, -0.459467682, -0.0522838366, 0.00725763192, -0.000496797757)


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
def gelu(x: Vector) -> Vector:
    """x Φ(x), the erf form, as max(x, 0) - |x| Φ(-|x|): one formula for both signs."""
    distance = absolute(x)
    return maximum(0.0, x) - distance * exp2(polynomial(distance, LOG2_NORMAL_TAIL), EXP2_FOR_FLOAT32)
