"""Handles through which compiled code draws batches and differentiates losses. The functions are in api.pxd."""

cimport cython
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc

from ._core.random.batch_cache cimport CACHE_ROWS, BatchCache, cached_batch
from ._core.random.cursor cimport Cursor
from ._core.passes.losses cimport SLOPE, LossRows
from ._core.passes.model cimport Model, weighted
from ._core.runtime.parallel cimport ParallelContext, solo
from ._core.random.schemes cimport Scheme
from ._core.simd.vectors cimport MAX_LANES


cdef enum:
    STACK_MARGINS = 64
    MOST_CACHED_SIZE = 16  # a larger batch uses most of a group of random words by itself
    CACHE_BYTES = 8 * (2 * CACHE_ROWS + 4)

# Each thread reads ahead for the handle that it used last.
cdef struct ThreadCache:
    uint64_t serial
    BatchCache batches

cdef extern from *:
    ctypedef char thread_local "_Alignas(8) _Thread_local char"

cdef thread_local[CACHE_BYTES] cache_of_thread
cdef uint64_t handles_made = 0


@cython.final
@cython.no_gc
cdef class SamplerHandle:
    """The batches of `sampler`, by number, with the seed and weights that it has now.

    Nothing done to the sampler later affects the handle, and drawing from the handle does not move the sampler.
    """

    def __cinit__(self, sampler):
        global handles_made
        if not isinstance(sampler, Cursor):
            raise TypeError(f"sampler must be a fastnoise sampler, not {type(sampler).__name__}")
        if not sampler.is_compiled:
            raise TypeError(
                f"compiled code cannot run the batch or correction of a {type(sampler).__name__}: "
                "pass it the arrays from draw(k) and correction"
            )
        cdef Scheme scheme = (<Cursor>sampler).checked_scheme()
        # While a scheme has readers, an update goes to a copy of it.
        scheme.readers += 1
        handles_made += 1
        self._scheme, self._key, self._serial = scheme, (<Cursor>sampler).batch_key, handles_made

    def __dealloc__(self):
        if self._scheme is not None:
            (<Scheme>self._scheme).readers -= 1

    @property
    def capacity(self):
        """No batch has more rows than this."""
        return batch_capacity(self)


@cython.final
cdef class LossHandle:
    """The loss of a `LinearRisk`, with each row's target, offset and sample weight."""

    def __cinit__(self, risk):
        cdef Model model = risk.model if isinstance(getattr(risk, "model", None), Model) else None
        if model is None or not (model.targets or model.labels) or model.rows.n != risk.n:
            raise TypeError(f"risk must be a LinearRisk with all its targets in memory, not {risk!r:.80}")
        if model.loss.needs_gil:
            raise TypeError(
                "compiled code cannot call this loss's derivative: make it a Numba cfunc or LowLevelCallable"
            )
        self._model = model


cdef int64_t batch_capacity(SamplerHandle sampler) noexcept nogil:
    return OUT_OF_RANGE if sampler is None else (<Scheme>sampler._scheme).capacity


cdef int64_t fill_batch(SamplerHandle sampler, int64_t t, int64_t* rows, double* corrections) noexcept nogil:
    if sampler is None or not 0 <= t < (<Scheme>sampler._scheme).limit:
        return OUT_OF_RANGE
    return make_batch(<Scheme>sampler._scheme, sampler._key, sampler._serial, t, rows, corrections)


cdef inline int64_t make_batch(
    Scheme scheme, uint64_t key, uint64_t serial, int64_t t, int64_t* rows, double* corrections
) noexcept nogil:
    cdef ParallelContext context
    cdef int64_t size
    if scheme.capacity <= MOST_CACHED_SIZE:
        size = cached_batch(thread_cache(serial), scheme, key, t, rows)
    else:
        context = solo()
        size = scheme.fill(key, t, 1, rows, &context)
        if context.failure:
            return OUT_OF_MEMORY
    if corrections:
        scheme.correct(rows, size, size, corrections)
    return size


cdef inline BatchCache* thread_cache(uint64_t serial) noexcept nogil:
    # The compiler would look the thread's address up again for each use.
    cdef volatile size_t address = <size_t>&cache_of_thread[0]
    cdef ThreadCache* cache = <ThreadCache*>address
    if cache.serial != serial:
        cache.serial, cache.batches.first, cache.batches.end = serial, -1, -1
    return &cache.batches


cdef int64_t margin_count(LossHandle loss) noexcept nogil:
    return OUT_OF_RANGE if loss is None else (<Model>loss._model).classes


cdef inline double target_of(Model model, int64_t row) noexcept nogil:
    return model.labels[row] if model.labels else model.targets[row]


cdef inline double weight_of(Model model, int64_t row) noexcept nogil:
    return model.sample_weights[row] if model.sample_weights else 1


cdef inline double offset_of(Model model, int64_t row) noexcept nogil:
    return model.offsets[row] if model.offsets else 0


cdef inline bint has_row(LossHandle loss, int64_t row) noexcept nogil:
    return loss is not None and 0 <= row < (<Model>loss._model).rows.n


cdef double loss_derivative(LossHandle loss, int64_t row, double margin) noexcept nogil:
    if not has_row(loss, row) or margin_count(loss) != 1:
        return NAN
    margin += offset_of(<Model>loss._model, row)
    cdef double slope = (<Model>loss._model).loss.slope(margin, target_of(<Model>loss._model, row), row, NULL)
    return weighted(slope, weight_of(<Model>loss._model, row))


cdef int64_t loss_derivatives(LossHandle loss, int64_t row, const double* margins, double* out) noexcept nogil:
    if not has_row(loss, row):
        return OUT_OF_RANGE
    return differentiate(<Model>loss._model, row, margins, out)


cdef inline int64_t differentiate(Model model, int64_t row, const double* margins, double* out) noexcept nogil:
    """The formulas work on whole vectors of rows, so the row is put in every lane."""
    cdef double[MAX_LANES] targets
    cdef double[STACK_MARGINS * MAX_LANES] stack
    cdef double* lanes = stack
    cdef int64_t k, lane
    if model.classes > STACK_MARGINS:
        lanes = <double*>malloc(model.classes * MAX_LANES * sizeof(double))
        if not lanes:
            return OUT_OF_MEMORY
    for lane in range(MAX_LANES):
        targets[lane] = target_of(model, row)
    for k in range(model.classes):
        for lane in range(MAX_LANES):
            lanes[k * MAX_LANES + lane] = margins[k] + offset_of(model, row)
    cdef LossRows rows = LossRows(lanes, &targets[0], 1, MAX_LANES, NULL, row, NULL)
    model.loss.evaluate(SLOPE, &rows)
    for k in range(model.classes):
        out[k] = weighted(lanes[k * MAX_LANES], weight_of(model, row))
    if lanes != stack:
        free(lanes)
    return 0
