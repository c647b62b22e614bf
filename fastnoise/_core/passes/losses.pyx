"""Each loss and its derivatives in the margin, written once for a vector of rows.

A kernel overwrites `count` margins, in buffers padded to whole vectors. A margin that is NaN or infinite gives
NaN under every loss, so that a flat stretch cannot hide bad data.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int64_t

from ..runtime.arguments cimport doubles
from ..runtime.parallel cimport ParallelContext, raise_failure, solo
from ..simd.vectors cimport (
    LANES,
    MAX_LANES,
    as_doubles,
    as_words,
    lane,
    less,
    load_doubles,
    magnitude,
    maximum,
    minimum,
    splat,
    store,
    uvec,
    vec,
    where,
)
from ..simd.vector_math cimport exp, exp_below_overflow, log1p

import numpy as np

cnp.import_array()

cdef enum Kind:
    QUADRATIC, HUBER, QUANTILE, POISSON, TWEEDIE, LOGISTIC, HINGE, SQUARED_HINGE, SOFTMAX

cdef dict KINDS = {
    "quadratic": QUADRATIC,
    "huber": HUBER,
    "quantile": QUANTILE,
    "poisson": POISSON,
    "tweedie": TWEEDIE,
    "logistic": LOGISTIC,
    "hinge": HINGE,
    "squared_hinge": SQUARED_HINGE,
    "softmax": SOFTMAX,
}


cdef inline vec pick(Order order, vec value, vec slope, vec curvature) noexcept nogil:
    """The order is a constant by now, so the compiler drops the other two."""
    if order == VALUE:
        return value
    if order == SLOPE:
        return slope
    return curvature


cdef inline vec unless(uvec mask, vec a) noexcept nogil:
    return as_doubles(as_words(a) & ~mask)


cdef inline vec quadratic(Order order, vec margin, vec y) noexcept nogil:
    cdef vec error = margin - y
    return pick(order, error * error, 2.0 * error, splat(2))


cdef inline vec huber(Order order, vec margin, vec y, double delta) noexcept nogil:
    cdef vec error = margin - y
    cdef vec clipped = minimum(maximum(error, splat(-delta)), splat(delta))
    cdef uvec linear = less(splat(delta), magnitude(error))
    return pick(order, clipped * (2.0 * error - clipped), 2.0 * clipped, unless(linear, splat(2)))


cdef inline vec quantile(Order order, vec margin, vec y, double q) noexcept nogil:
    cdef vec slope = where(less(y, margin), splat(1 - q), splat(-q))
    return pick(order, slope * (margin - y), slope, splat(0))


cdef inline vec poisson(Order order, vec margin, vec y) noexcept nogil:
    cdef vec rate = exp(margin)
    return pick(order, rate - y * margin, rate - y, rate)


cdef inline vec tweedie(Order order, vec margin, vec y, double power) noexcept nogil:
    """For 1 < power <= 2. A target of 0 must silence its term even where the exponential overflows."""
    cdef double up = 2 - power, down = power - 1
    cdef vec rising = exp(up * margin)
    cdef vec falling = where(less(splat(0), y), y * exp(-down * margin), splat(0))
    cdef vec integral = rising * (1 / up) if up else margin
    return pick(order, integral + falling * (1 / down), rising - falling, up * rising + down * falling)


cdef inline vec logistic(Order order, vec margin, vec y) noexcept nogil:
    cdef vec agreement = y * margin
    cdef vec small = exp_below_overflow(-magnitude(margin))
    cdef vec total = 1.0 + small
    cdef vec slope = where(less(agreement, splat(0)), -y, -y * small) / total
    return pick(order, log1p(small) - minimum(agreement, splat(0)), slope, small / (total * total))


cdef inline vec hinge(Order order, vec margin, vec y, double kink) noexcept nogil:
    cdef uvec flat = less(splat(kink), y * margin)
    return pick(order, unless(flat, kink - y * margin), unless(flat, -y), splat(0))


cdef inline vec squared_hinge(Order order, vec margin, vec y) noexcept nogil:
    cdef uvec flat = less(splat(1), y * margin)
    cdef vec shortfall = unless(flat, 1.0 - y * margin)
    return pick(order, shortfall * shortfall, -2.0 * y * shortfall, unless(flat, splat(2)))


cdef inline vec formula(int kind, Order order, vec margin, vec y, double parameter) noexcept nogil:
    cdef vec result
    if kind == LOGISTIC:
        result = logistic(order, margin, y)
    elif kind == QUADRATIC:
        result = quadratic(order, margin, y)
    elif kind == HINGE:
        result = hinge(order, margin, y, parameter)
    elif kind == SQUARED_HINGE:
        result = squared_hinge(order, margin, y)
    elif kind == HUBER:
        result = huber(order, margin, y, parameter)
    elif kind == POISSON:
        result = poisson(order, margin, y)
    elif kind == TWEEDIE:
        result = tweedie(order, margin, y, parameter)
    elif kind == QUANTILE:
        result = quantile(order, margin, y, parameter)
    else:
        result = splat(NAN)
    return result + (margin - margin)


cdef inline void apply(int kind, Order order, double parameter, const double* targets, double* margins,
                       int64_t count) noexcept nogil:
    cdef int64_t i
    for i from 0 <= i < count by LANES:
        store(margins + i, formula(kind, order, load_doubles(margins + i), load_doubles(targets + i), parameter))


cdef inline uvec is_class(vec y, int64_t k) noexcept nogil:
    return less(magnitude(y - <double>k), splat(0.5))


cdef void softmax(Order order, int64_t classes, const double* targets, double* margins, int64_t stride,
                  int64_t count) noexcept nogil:
    """Class k's margins start at k * stride. Values replace the first class's; curvatures are the diagonal."""
    cdef vec y, margin, top, own, poison, rivals, weight, inverse, rest
    cdef int64_t i, k
    for i from 0 <= i < count by LANES:
        y = load_doubles(targets + i)
        top = own = load_doubles(margins + i)
        poison = splat(0)
        for k in range(classes):
            margin = load_doubles(margins + k * stride + i)
            top = maximum(top, margin)
            own = where(is_class(y, k), margin, own)
            poison += margin - margin
        # Summing the other classes apart keeps 1 - p exact when the right class is nearly certain.
        rivals = poison
        for k in range(classes):
            weight = exp_below_overflow(load_doubles(margins + k * stride + i) - top)
            store(margins + k * stride + i, weight)
            rivals += unless(is_class(y, k), weight)
        weight = exp_below_overflow(own - top)
        if order == VALUE:
            rest = where(less(own, top), (rivals - 1.0) + weight, rivals)
            store(margins + i, (top - own) + log1p(maximum(rest, splat(0))) + poison)
            continue
        inverse = splat(1) / (rivals + weight)
        for k in range(classes):
            weight = load_doubles(margins + k * stride + i) * inverse
            if order == SLOPE:
                weight = where(is_class(y, k), -rivals * inverse, weight)
            else:
                weight *= where(is_class(y, k), rivals * inverse, 1.0 - weight)
            store(margins + k * stride + i, weight)


cdef class LossKernel:
    """What the passes ask of a loss. `classes` counts the margins of a row."""

    cdef void evaluate(self, Order order, LossRows* rows) noexcept nogil:
        """Replace the margins by the loss or a derivative. It may spoil those of the next few rows."""

    cdef double slope(self, double margin, double target, int64_t row, ParallelContext* context) noexcept nogil:
        """For one row of a loss with one margin, in registers, since a step of SGD is waiting for it."""
        cdef LossRows rows = LossRows(&margin, &target, 1, 0, NULL, row, context)
        self.evaluate(SLOPE, &rows)
        return margin

    def terms(self, int order, margins, targets):
        """The loss (order 0) or a derivative, for one margin a row."""
        cdef int64_t count = len(margins)
        cdef cnp.ndarray padded = np.zeros((2, count + MAX_LANES))
        padded[:, :count] = margins, targets
        cdef ParallelContext context = solo()
        cdef double* first = doubles(padded)
        cdef LossRows rows = LossRows(first, first + count + MAX_LANES, count, 0, NULL, -1, &context)
        self.evaluate(<Order>order, &rows)
        raise_failure(&context)
        return padded[0, :count]


@cython.final
cdef class Formula(LossKernel):
    """One of the formulas above, by name."""

    cdef int kind
    cdef double parameter

    def __init__(self, str name, double parameter=0, int64_t classes=1):
        self.kind, self.parameter, self.classes = KINDS[name], parameter, classes

    cdef void evaluate(self, Order order, LossRows* rows) noexcept nogil:
        if self.kind == SOFTMAX:
            softmax(order, self.classes, rows.targets, rows.margins, rows.stride, rows.count)
        elif order == SLOPE:
            apply(self.kind, SLOPE, self.parameter, rows.targets, rows.margins, rows.count)
        elif order == VALUE:
            apply(self.kind, VALUE, self.parameter, rows.targets, rows.margins, rows.count)
        else:
            apply(self.kind, CURVATURE, self.parameter, rows.targets, rows.margins, rows.count)

    cdef double slope(self, double margin, double target, int64_t row, ParallelContext* context) noexcept nogil:
        return lane(formula(self.kind, SLOPE, splat(margin), splat(target), self.parameter), 0)
