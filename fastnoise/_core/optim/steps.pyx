"""The loop of SGD.

Batches are drawn a chunk of steps ahead, so their rows can be prefetched. A thread advances a few runs in
step, which fills the loss's vectors when batches are tiny. The weights are held as `scale * v`, so that the
ridge penalty costs one multiplication and a sparse step only its stored entries.
"""

cimport cython
cimport numpy as cnp
from libc.math cimport fabs
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from ..runtime.arguments cimport doubles, new_array
from ..passes.losses cimport SLOPE
from ..passes.model cimport Model, Worker, close, row_slope
from ..runtime.parallel cimport ParallelContext, allocate, assemble, for_each, raise_failure, release, stopped
from ..matrix.row_major cimport add_paired, paired_margins
from ..random.schemes cimport Scheme, RandomAccessScheme
from ..simd.vectors cimport MAX_LANES, ceil_div, round_up
from ..matrix.tile cimport Tile, Vectors, one
from ..simd.tile_math cimport add_scaled, weighted_sum

import numpy as np

from ..runtime.resources import require_memory

cnp.import_array()

cdef enum:
    MOST_GROUPED = 16
    CHUNK_ROWS = 4096
    WHOLE_BATCH_ROWS = 128  # larger batches are read a tile at a time

# The sum of the iterates so far is `scale_sum * v + rest`, which cancels more as the scale shrinks.
cdef double LEAST_SCALE = 1e-50, LEAST_AVERAGED_SCALE = 1e-3

cdef struct Run:
    double* v  # intercepts stand in it unscaled, and their sums in `rest` whole
    double* rest
    double scale, inverse, scale_sum

# The batches of a few steps of a few runs, ordered by step and then by run.
cdef struct Chunk:
    int64_t* rows
    int64_t* starts
    double* factors
    int64_t* drawn
    double* held  # residuals of a sparse batch that spans tiles


@cython.final
cdef class Descent:
    """The runs with these keys, which start from `w0`. With `average`, each also sums its iterates."""

    cdef Model model
    cdef Scheme scheme
    cdef cnp.ndarray keys, weights, sums
    cdef int64_t runs, padded, grouped, chunk_steps
    cdef bint single_rows  # every batch is one row, and a step needs nothing unusual
    cdef readonly double step_nanoseconds
    cdef ParallelContext context
    # One call's work.
    cdef int64_t first, count, record_every, records
    cdef const double* sizes
    cdef double* path

    def __init__(self, Model model not None, Scheme scheme not None, keys, cnp.ndarray w0 not None, bint average):
        self.model, self.scheme, self.keys, self.runs = model, scheme, np.array(keys, np.uint64), len(keys)
        self.padded = round_up(model.n_params, MAX_LANES) + 2 * MAX_LANES
        require_memory((3.0 + model.classes) * scheme.capacity, "one batch")
        self.weights = aligned_zeros(self.runs, self.padded)
        self.weights[:, :model.n_params] = w0.ravel()
        self.sums = aligned_zeros(self.runs, self.padded) if average else None
        # The grouping changes the rounding, so it must not depend on the number of threads.
        self.grouped = 1
        if self.runs >= 2 * MAX_LANES and scheme.capacity < MAX_LANES and model.n_params <= 512:
            self.grouped = MOST_GROUPED if self.runs >= 8 * MOST_GROUPED and model.n_params <= 64 else MAX_LANES
        self.single_rows = (
            scheme.capacity == 1 and (not scheme.ragged or isinstance(scheme, RandomAccessScheme)) and model.classes == 1
            and not (model.l1 or average or (self.grouped > 1 and model.rows.sparse))
        )
        self.chunk_steps = max(1, CHUNK_ROWS // (self.grouped * max(scheme.capacity, 1)))
        self.step_nanoseconds = 50 + self.grouped * (
            scheme.capacity * model.classes * (20 + model.rows.entries_per_row * (3 if model.rows.sparse else 1))
            + (model.n_params if model.l1 else 0)
        )

    @property
    def w(self):
        """Each run's weights, as a view."""
        return self.weights[:, :self.model.n_params]

    @property
    def iterate_sums(self):
        """Each run's sum of the iterates before each step, as a view that the caller may reset."""
        return self.sums[:, :self.model.n_params]

    def advance(self, int64_t first, cnp.ndarray sizes not None, int64_t record_every):
        """Take steps of these sizes on batches `first` onward. Returns w after every `record_every` of them."""
        self.first, self.count, self.sizes = first, len(sizes), doubles(sizes)
        self.record_every, self.records = record_every, self.count // record_every
        cdef cnp.ndarray path = new_array(cnp.NPY_DOUBLE, self.runs * self.records, self.model.n_params)
        cdef int64_t groups = ceil_div(self.runs, self.grouped)
        self.path = doubles(path)
        assemble(&self.context, self.step_nanoseconds * self.count * groups)
        self.scheme.readers += 1
        with nogil:
            for_each(&self.context, groups, advance_group, <void*>self)
        self.scheme.readers -= 1
        raise_failure(&self.context)
        return path.reshape(self.runs, self.records, self.model.n_params)

    cdef void advance_runs(self, int64_t first_run, int64_t count) noexcept nogil:
        cdef Run[MOST_GROUPED] runs
        cdef Worker worker
        cdef Chunk chunk
        cdef int64_t batches = self.chunk_steps * count, rows = batches * self.scheme.capacity, done, r
        cdef int64_t held = self.model.classes * count * self.scheme.capacity if self.model.rows.sparse else 0
        for r in range(count):
            runs[r] = Run(<double*>cnp.PyArray_DATA(self.weights) + (first_run + r) * self.padded, NULL, 1, 1, 0)
            if self.sums is not None:
                runs[r].rest = <double*>cnp.PyArray_DATA(self.sums) + (first_run + r) * self.padded
        chunk.rows = <int64_t*>allocate(&self.context, 8 * (3 * rows + batches + 1 + held))
        cdef int64_t step_rows = count * max(self.scheme.capacity, 1), tile_rows = self.model.rows.gather_rows
        if step_rows <= WHOLE_BATCH_ROWS:
            tile_rows = round_up(tile_rows, step_rows)
        cdef int64_t summed = 0 if self.model.rows.sparse or step_rows <= tile_rows else self.padded
        if chunk.rows and self.model.open(&worker, &self.context, tile_rows, True, summed):
            chunk.drawn = chunk.rows + rows
            chunk.starts = chunk.drawn + rows
            chunk.factors = <double*>(chunk.starts + batches + 1)
            chunk.held = chunk.factors + rows
            done = 0
            while done < self.count and not stopped(&self.context):
                batches = min(self.chunk_steps, self.count - done)
                self.draw(&chunk, first_run, count, self.first + done, batches)
                if self.context.failure:
                    break
                if self.single_rows:
                    self.take_single_steps(&worker, &chunk, runs, first_run, count, done, batches)
                else:
                    self.take_steps(&worker, &chunk, runs, first_run, count, done, batches)
                done += batches
            close(&worker)
        release(chunk.rows)
        for r in range(count):
            self.unscale(&runs[r])

    cdef void draw(self, Chunk* chunk, int64_t first_run, int64_t runs, int64_t first, int64_t steps) noexcept nogil:
        cdef const uint64_t* keys = <const uint64_t*>cnp.PyArray_DATA(self.keys) + first_run
        cdef int64_t capacity = self.scheme.capacity, filled = 0, size = capacity, step, r, i
        cdef int64_t* unread[MOST_GROUPED]
        for r in range(runs):
            unread[r] = chunk.drawn + r * steps * capacity if runs > 1 else chunk.rows
            self.scheme.fill(keys[r], first, steps, unread[r], &self.context)
        if self.single_rows and not self.context.failure:
            for r in range(runs if runs > 1 else 0):
                for step in range(steps):
                    chunk.rows[step * runs + r] = unread[r][step]
            self.scheme.correct(chunk.rows, steps * runs, 1, chunk.factors)
            return
        for step in range(0 if self.context.failure else steps):
            for r in range(runs):
                if self.scheme.ragged:
                    size = self.scheme.size(keys[r], first + step, &self.context)
                for i in range(size if runs > 1 else 0):
                    chunk.rows[filled + i] = unread[r][i]
                unread[r] += size
                chunk.starts[step * runs + r] = filled
                self.scheme.correct(chunk.rows + filled, size, size, chunk.factors + filled)
                filled += size
        chunk.starts[steps * runs] = filled

    cdef void take_steps(self, Worker* worker, Chunk* chunk, Run* runs, int64_t first_run, int64_t count,
                         int64_t done, int64_t steps) noexcept nogil:
        cdef int64_t total = chunk.starts[steps * count], base = 0, loaded = 0, step, r
        cdef int64_t until_record = self.record_every - done % self.record_every
        cdef const int64_t* starts = chunk.starts
        cdef double size
        for step in range(done, done + steps):
            size = self.sizes[step]
            if starts[count] > loaded:
                base = starts[0]
                if not self.model.load(worker, 0, chunk.rows + base, total - base):
                    return
                loaded = base + worker.tile.count
            if starts[count] > loaded:
                for r in range(count):
                    if self.model.rows.sparse:
                        self.step_in_two_readings(worker, chunk, &runs[r], starts[r], starts[r + 1], total, size)
                    else:
                        self.step_by_sum(worker, chunk, &runs[r], starts[r], starts[r + 1], total, size)
                base = loaded = starts[count]
            elif starts[count] == starts[0]:
                for r in range(count):
                    self.shrink(&runs[r], 0)
            else:
                for r in range(count):
                    self.margins(worker, &runs[r], starts[r] - base, starts[r + 1] - base)
                self.model.apply_loss(worker, SLOPE, starts[0] - base, starts[count] - base, worker.residuals)
                for r in range(count):
                    self.shrink(&runs[r], size * sum_of(chunk.factors, starts[r], starts[r + 1]))
                    self.add_rows(worker, &runs[r], starts[r] - base, starts[r + 1] - base, chunk.factors + base, size)
            starts += count
            until_record -= 1
            if until_record == 0:
                until_record = self.record_every
                for r in range(count):
                    self.record(&runs[r], (first_run + r) * self.records + step // self.record_every)

    cdef void take_single_steps(self, Worker* worker, Chunk* chunk, Run* runs, int64_t first_run, int64_t count,
                                int64_t done, int64_t steps) noexcept nogil:
        """Steps on one row each, as many at a time as a tile holds and no record interrupts."""
        cdef int64_t step = 0, row = 0, loaded = 0, size, r, i
        cdef double* sizes = worker.spare
        while step < steps:
            if row == loaded:
                if not self.model.load(worker, 0, chunk.rows + step * count, (steps - step) * count):
                    return
                row, loaded = 0, worker.tile.count
            size = min((loaded - row) // count, self.record_every - (done + step) % self.record_every)
            for i in range(size):
                for r in range(count):
                    sizes[row + i * count + r] = self.sizes[done + step + i] * chunk.factors[(step + i) * count + r]
            if count == 1:
                self.step_alone(worker, runs, row, row + size, sizes)
            else:
                self.step_together(worker, runs, count, row, row + size * count, sizes)
            row += size * count
            step += size
            for r in range(0 if (done + step) % self.record_every else count):
                self.record(&runs[r], (first_run + r) * self.records + (done + step) // self.record_every - 1)

    cdef void step_alone(self, Worker* worker, Run* run, int64_t begin, int64_t end,
                         const double* sizes) noexcept nogil:
        """Each step waits for the last, so what matters is the latency from one slope to the next.

        For float64 rows, the next row's product is taken before this step moves v, and mended afterwards.
        """
        cdef Tile* tile = &worker.tile
        cdef bint early = tile.rows != NULL and not tile.is_float32
        cdef double bias = run.v[self.model.n_coef - 1] if self.model.intercept else 0
        cdef double product = tile.kernels.margin(tile, begin, run.v), overlap = 0, slope, move
        cdef int64_t row
        for row in range(begin, end):
            slope = row_slope(self.model, worker, row, run.scale * product + bias)
            move = -sizes[row]
            self.shrink(run, sizes[row])
            if self.model.intercept:
                bias += slope * move
            move *= run.inverse
            if early and row + 1 < end:
                product = tile.kernels.margin(tile, row + 1, run.v)
                overlap = tile.kernels.margin(tile, row + 1, <const double*>tile.rows[row])
                product += slope * (move * overlap)
            tile.kernels.add_row(tile, row, slope * move, run.v)
            if not early and row + 1 < end:
                product = tile.kernels.margin(tile, row + 1, run.v)
        if self.model.intercept:
            run.v[self.model.n_coef - 1] = bias

    cdef void step_together(self, Worker* worker, Run* runs, int64_t count, int64_t begin, int64_t end,
                            const double* sizes) noexcept nogil:
        """Dense steps of several runs, which have a lane each."""
        cdef double[MOST_GROUPED] scales, biases, moves
        cdef Vectors weights = Vectors(runs[0].v, self.padded, count)
        cdef double ridge = 2 * self.model.l2
        cdef double* slopes
        cdef int64_t row, r, extreme
        for r in range(count):
            scales[r], biases[r] = runs[r].scale, runs[r].v[self.model.n_coef - 1] if self.model.intercept else 0
        for row from begin <= row < end by count:
            slopes, extreme = worker.residuals + row, 0
            paired_margins(&worker.tile, row, weights, worker.residuals)
            for r in range(count):
                slopes[r] = scales[r] * slopes[r] + biases[r]
                scales[r] *= 1 - ridge * sizes[row + r]
                extreme |= (fabs(scales[r]) <= LEAST_SCALE) | (fabs(scales[r]) >= 1 / LEAST_SCALE)
            for r in range(count if extreme else 0):
                add_scaled(runs[r].v, 0, runs[r].v, scales[r], self.model.rows.n_features)
                scales[r] = 1
            self.model.apply_loss(worker, SLOPE, row, row + count, worker.residuals)
            for r in range(count):
                moves[r] = slopes[r] * (-sizes[row + r] / scales[r])
            add_paired(&worker.tile, row, moves, weights)
            for r in range(count if self.model.intercept else 0):
                biases[r] -= sizes[row + r] * slopes[r]
        for r in range(count):
            runs[r].scale, runs[r].inverse = scales[r], 1 / scales[r]
            if self.model.intercept:
                runs[r].v[self.model.n_coef - 1] = biases[r]

    cdef void step_by_sum(self, Worker* worker, Chunk* chunk, Run* run, int64_t start, int64_t stop, int64_t total,
                          double size) noexcept nogil:
        """A dense batch that spans tiles: its gradient is summed apart, and then moves w."""
        cdef int64_t width = self.model.rows.n_features, position = start, count, at
        cdef double* gradient = <double*>memset(worker.extra, 0, self.model.n_params * sizeof(double))
        while position < stop:
            self.model.load(worker, 0, chunk.rows + position, total - position)
            count = worker.tile.count = min(worker.tile.count, stop - position)
            self.margins(worker, run, 0, count)
            self.model.apply_loss(worker, SLOPE, 0, count, worker.residuals)
            self.model.scale_residuals(worker, chunk.factors + position)
            self.model.add_gradients(worker, 0, count, 1, worker.residuals, gradient)
            position += count
        self.shrink(run, size * sum_of(chunk.factors, start, stop))
        for at from 0 <= at < self.model.n_params by self.model.n_coef:
            add_scaled(run.v + at, 1, gradient + at, -size * run.inverse, width)
            if run.scale_sum:
                add_scaled(run.rest + at, 1, gradient + at, size * run.inverse * run.scale_sum, width)
            if self.model.intercept:
                run.v[at + width] -= size * gradient[at + width]

    cdef void step_in_two_readings(self, Worker* worker, Chunk* chunk, Run* run, int64_t start, int64_t stop,
                                   int64_t total, double size) noexcept nogil:
        """A sparse batch that spans tiles: all residuals are taken before w moves, and the rows are then added."""
        cdef int64_t position, count, k
        cdef double* held
        cdef double* residuals
        cdef int adding
        for adding in range(2):
            position = start
            while position < stop:
                if not self.model.load(worker, 0, chunk.rows + position, (stop if adding else total) - position):
                    return
                count = min(worker.tile.count, stop - position)
                if not adding:
                    self.margins(worker, run, 0, count)
                    self.model.apply_loss(worker, SLOPE, 0, count, worker.residuals)
                for k in range(self.model.classes):
                    held = chunk.held + k * (stop - start) + position - start
                    residuals = worker.residuals + k * worker.stride
                    memcpy(residuals if adding else held, held if adding else residuals, count * sizeof(double))
                if adding:
                    self.add_rows(worker, run, 0, count, chunk.factors + position, size)
                position += count
                if (position - start) % 256 < count and stopped(&self.context):
                    return
            if not adding:
                self.shrink(run, size * sum_of(chunk.factors, start, stop))

    cdef inline void margins(self, Worker* worker, Run* run, int64_t begin, int64_t end) noexcept nogil:
        cdef double* out = worker.residuals
        cdef const double* v = run.v
        cdef double scale = run.scale, bias
        cdef int64_t _, i
        for _ in range(self.model.classes):
            bias = v[self.model.n_coef - 1] if self.model.intercept else 0
            if end - begin == 1:
                out[begin] = scale * worker.tile.kernels.margin(&worker.tile, begin, v) + bias
            else:
                worker.tile.kernels.margins(&worker.tile, begin, end, one(v), one(out))
                for i in range(begin, end):
                    out[i] = scale * out[i] + bias
            v += self.model.n_coef
            out += worker.stride

    cdef inline void shrink(self, Run* run, double size) noexcept nogil:
        """Count the iterate, and take the penalty's part of a step. Corrections weight it like the rest."""
        cdef int64_t k
        if run.rest:
            run.scale_sum += run.scale
            for k in range(1, self.model.classes + 1 if self.model.intercept else 0):
                run.rest[k * self.model.n_coef - 1] += run.v[k * self.model.n_coef - 1]
        if self.model.l1:
            if run.rest:
                self.unscale(run)
            self.model.add_penalty(run.v, -size, run.v)
        elif self.model.l2:
            run.scale *= 1 - 2 * self.model.l2 * size
            run.inverse = 1 / run.scale
            if not (LEAST_AVERAGED_SCALE if run.rest else LEAST_SCALE) < fabs(run.scale) < 1 / LEAST_SCALE:
                self.unscale(run)

    cdef inline void add_rows(self, Worker* worker, Run* run, int64_t begin, int64_t end, const double* factors,
                              double size) noexcept nogil:
        cdef double* residuals = worker.residuals
        cdef double move = -size * run.inverse
        cdef int64_t k, i
        for k in range(self.model.classes):
            if end - begin == 1:
                residuals[begin] *= move * factors[begin]
            else:
                for i in range(begin, end):
                    residuals[i] *= move * factors[i]
            self.add_class(
                &worker.tile, run, k * self.model.n_coef, begin, end, residuals,
                run.scale * sum_of(residuals, begin, end) if self.model.intercept else 0,
            )
            residuals += worker.stride

    cdef inline void add_class(self, Tile* tile, Run* run, int64_t offset, int64_t begin, int64_t end,
                               double* moves, double bias_move) noexcept nogil:
        cdef int64_t i
        if end - begin == 1:
            tile.kernels.add_row(tile, begin, moves[begin], run.v + offset)
        else:
            tile.kernels.add_rows(tile, begin, end, one(moves), one(run.v + offset))
        if self.model.intercept:
            run.v[offset + self.model.n_coef - 1] += bias_move
        if run.scale_sum:
            for i in range(begin, end):
                moves[i] *= -run.scale_sum
            tile.kernels.add_rows(tile, begin, end, one(moves), one(run.rest + offset))

    cdef void unscale(self, Run* run) noexcept nogil:
        """Make v the weights themselves, and `rest` the whole sum."""
        cdef int64_t width = self.model.rows.n_features, k
        cdef double* v
        for k in range(self.model.classes):
            v = run.v + k * self.model.n_coef
            if run.scale_sum:
                add_scaled(run.rest + k * self.model.n_coef, 1, v, run.scale_sum, width)
            if run.scale != 1:
                add_scaled(v, 0, v, run.scale, width)
        run.scale, run.inverse, run.scale_sum = 1, 1, 0

    cdef void record(self, Run* run, int64_t place) noexcept nogil:
        cdef double* out = self.path + place * self.model.n_params
        cdef int64_t k
        add_scaled(out, 0, run.v, run.scale, self.model.n_params)
        for k in range(1, self.model.classes + 1 if self.model.intercept else 0):
            out[k * self.model.n_coef - 1] = run.v[k * self.model.n_coef - 1]


cdef inline double sum_of(const double* values, int64_t begin, int64_t end) noexcept nogil:
    return values[begin] if end - begin == 1 else weighted_sum(values + begin, NULL, end - begin)


cdef void advance_group(void* descent, int64_t group) noexcept nogil:
    cdef int64_t grouped = (<Descent>descent).grouped, first = group * grouped
    (<Descent>descent).advance_runs(first, min(grouped, (<Descent>descent).runs - first))


cdef cnp.ndarray aligned_zeros(int64_t rows, int64_t columns):
    """A vector that straddles cache lines cannot be forwarded from one step's store to the next step's load."""
    require_memory(<double>rows * columns, f"the weights of {rows} runs")
    numbers = np.zeros(rows * columns + MAX_LANES)
    skip = -numbers.ctypes.data % 64 // 8
    return numbers[skip:skip + rows * columns].reshape(rows, columns)
