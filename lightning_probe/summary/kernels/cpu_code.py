"""The fold as Numba compiles it: one read of each tensor, in chunks that do not depend on the number of threads.

It is written on raw addresses and in few functions, because each array type and each call costs time to compile.
"""

import math

from numba.extending import register_jitable

from lightning_probe.summary.formulas import accepts, centre_moments, place, pool_moments, scramble
from lightning_probe.summary.kernels import lanes as v
from lightning_probe.summary.kernels.lanes import FLOAT32, FLOAT64, LANES
from lightning_probe.summary.tally import HEADER_BYTES, SUBSET

# A plan is int64 fields: those for the whole call, those that ``fold`` sets for each job, then each job's own.
SCRATCH, DTYPE, JOBS, THREADS, FIRST_BITS, SCAN, PARALLEL, THREAD_NUMBER, TEAM_SIZE = range(9)
JOB, CHUNKS, TEAM, PLAN_FIELDS = range(9, 13)
ADDRESS, NUMEL, WIDTH, INNER, BUFFER, SUBSET_AT, SEEN, JOB_FIELDS = range(8)

CHUNK = 1 << 14
_MAX_CHUNKS = 256
_RECORD_BYTES = 128  # A chunk's finite values, zeros, min, max, scale, shift and four sums.
_UNITS_AT = _RECORD_BYTES * _MAX_CHUNKS
_PADDING = 2 * LANES

for _formula in (accepts, centre_moments, place, pool_moments, scramble):
    register_jitable(error_model="numpy", no_cfunc_wrapper=True)(_formula)


def scratch_bytes(threads: int, width: int) -> int:
    """Room for each chunk's record, then for each thread's least and greatest value of each unit."""
    return _UNITS_AT + threads * 16 * (width + _PADDING)


def scan(plan_at: int) -> None:
    """One thread's share of the current job: its chunks' records, its own extremes by unit, and its draws."""
    plan = v.int64s(plan_at)
    job, dtype, chunks = v.int64s(plan[JOB]), plan[DTYPE], plan[CHUNKS]
    address, numel, width, seen = job[ADDRESS], job[NUMEL], job[WIDTH], job[SEEN]
    thread, team = 0, plan[TEAM]
    if team > 1:
        thread, granted = v.ask(plan[THREAD_NUMBER]), v.ask(plan[TEAM_SIZE])
        team = granted if granted < team else team
    lows = plan[SCRATCH] + _UNITS_AT + thread * 16 * (width + _PADDING)
    highs = lows + 8 * (width + _PADDING)
    subset, first_bits = job[BUFFER] + job[SUBSET_AT], v.uint32s(plan[FIRST_BITS])
    itemsize = 4 if dtype == FLOAT32 else 8 if dtype == FLOAT64 else 2
    # A run is a stretch of one unit, or, where neighbours are different units, a row across all of them.
    across = (job[INNER] == 1) & (width > 1)
    run = width if across else job[INNER] if width > 1 else numel
    zero, one, top, bottom = v.splat(0.0), v.splat(1.0), v.splat(math.inf), v.splat(-math.inf)

    chunk = thread * chunks // team
    while chunk < chunks and chunk < (thread + 1) * chunks // team:
        start, stop = chunk * numel // chunks, (chunk + 1) * numel // chunks
        record = v.float64s(plan[SCRATCH] + chunk * _RECORD_BYTES)
        origin, scale, at = math.nan, 1.0, start
        while origin - origin != 0:  # Sums are taken about the first finite value, so that they do not cancel.
            origin = v.read(address, dtype, at) if at < stop else 0.0
            at += 1
        while True:
            inverse, shift = v.splat(1 / scale), v.splat(-origin / scale)
            n = zeros = s1 = s2 = s3 = s4 = zero
            low, high = top, bottom
            at, offset, unit = start, start % run, start // run % (width + (width == 0))
            while at < stop:
                end = at + run - offset if at + run - offset < stop else stop
                run_low, run_high = top, bottom
                while at < end:
                    v.prefetch(address + at * itemsize + 4096)
                    x = v.load(address, dtype, at) if at + LANES <= end else v.load_first(address, dtype, at, end - at)
                    finite = v.is_finite(x)
                    n, zeros = v.where(finite, v.add(n, one), n), v.where(v.is_zero(x), v.add(zeros, one), zeros)
                    d = v.where(finite, v.multiply_add(x, inverse, shift), zero)
                    square = v.multiply(d, d)
                    s1, s2 = v.add(s1, d), v.add(s2, square)
                    s3, s4 = v.multiply_add(square, d, s3), v.multiply_add(square, square, s4)
                    run_low, run_high = v.lesser(finite, x, run_low), v.greater(finite, x, run_high)
                    if across:
                        v.store(lows, offset, v.lesser(finite, x, v.load(lows, FLOAT64, offset)))
                        v.store(highs, offset, v.greater(finite, x, v.load(highs, FLOAT64, offset)))
                    at, offset = at + LANES, offset + LANES
                low, high = (
                    v.lesser(v.is_finite(run_low), run_low, low),
                    v.greater(v.is_finite(run_high), run_high, high),
                )
                if not across:
                    v.lower(lows + 8 * unit, v.least(run_low))
                    v.lift(highs + 8 * unit, v.greatest(run_high))
                at, offset, unit = end, 0, unit + 1 if unit + 1 < width else 0
            least, greatest = v.least(low), v.greatest(high)
            absmax = greatest if greatest > -least else -least
            if scale != 1 or absmax <= 0 or 1e-50 < absmax < 1e50:
                break
            scale = v.power_of_two(absmax)  # Only float64 gets here: its fourth powers were out of range.
        record[0], record[1], record[2], record[3] = v.total(n), v.total(zeros), least, greatest
        record[4], record[5] = scale, origin / scale
        record[6], record[7], record[8], record[9] = v.total(s1), v.total(s2), v.total(s3), v.total(s4)

        if seen + numel <= SUBSET:
            for at in range(start, stop):
                v.copy(address, dtype, at, subset, seen + at)
        elif seen:
            for at in range(chunk * SUBSET // chunks, (chunk + 1) * SUBSET // chunks):
                bits = scramble(at, seen)
                if accepts(bits, numel, seen):
                    v.copy(address, dtype, place(at, bits, SUBSET, numel), subset, at)
        else:  # These slots draw from the chunk that is still in the cache. Hashing would be most of the cost.
            for at in range(chunk * SUBSET // chunks, (chunk + 1) * SUBSET // chunks):
                v.copy(address, dtype, place(at, first_bits[at], SUBSET, numel), subset, at)
        chunk += 1


def fold(plan_at: int) -> None:
    """Have each job scanned, on all threads if it is large, and pool the results into its buffer in a fixed order."""
    plan = v.int64s(plan_at)
    dtype, units = plan[DTYPE], plan[SCRATCH] + _UNITS_AT
    wide = FLOAT64 if dtype == FLOAT64 else FLOAT32
    plan[JOB] = plan_at + 8 * PLAN_FIELDS
    while plan[JOB] < plan_at + 8 * (PLAN_FIELDS + JOB_FIELDS * plan[JOBS]):
        job = v.int64s(plan[JOB])
        width, buffer, fresh = job[WIDTH], job[BUFFER], job[SEEN] == 0
        chunks = plan[CHUNKS] = (
            job[NUMEL] // CHUNK + (job[NUMEL] < CHUNK) if job[NUMEL] < CHUNK * _MAX_CHUNKS else _MAX_CHUNKS
        )
        team = plan[TEAM] = chunks if chunks < plan[THREADS] else plan[THREADS]
        padded, at = width + _PADDING, 0
        while at < 2 * team * padded:  # Each stretch overwrites what the one before has spilled.
            v.store(units, at, v.splat(-math.inf if at // padded % 2 else math.inf))
            at = at + LANES if at % padded + 2 * LANES <= padded else at - at % padded + padded
        # OpenMP ends the threads that a team leaves out, so the team is always torch's whole pool.
        v.call(plan[PARALLEL] if team > 1 else plan[SCAN], plan[SCAN] if team > 1 else plan_at, plan_at, plan[THREADS])

        counts, reals = v.int64s(buffer), v.float64s(buffer + 16)
        if fresh:
            counts[0] = counts[1] = 0
            reals[0], reals[1] = math.inf, -math.inf
            reals[2] = reals[3] = reals[4] = reals[5] = reals[6] = 0.0
        moments, at = (counts[0] + 0.0, reals[2], reals[3], reals[4], reals[5], reals[6]), 0
        while at < chunks:
            r = v.float64s(plan[SCRATCH] + at * _RECORD_BYTES)
            # The scale must follow the values, or that of a chunk of zeros would swamp one of tiny values.
            scale = r[4] if (r[2] != 0) | (r[3] != 0) else 0.0
            moments = pool_moments(moments, centre_moments(r[0], scale, r[5], r[6], r[7], r[8], r[9]))
            counts[0], counts[1] = counts[0] + r[0], counts[1] + r[1]
            v.lower(buffer + 16, r[2])
            v.lift(buffer + 24, r[3])
            at += 1
        _, reals[2], reals[3], reals[4], reals[5], reals[6] = moments

        at = 0
        while at < width:
            low = math.inf if fresh else v.read(buffer + HEADER_BYTES, wide, at)
            high = -math.inf if fresh else v.read(buffer + HEADER_BYTES, wide, width + at)
            mine, thread = v.float64s(units + 8 * at), 0
            while thread < 2 * team * padded:
                low = mine[thread] if mine[thread] < low else low
                high = mine[thread + padded] if mine[thread + padded] > high else high
                thread += 2 * padded
            v.write(buffer + HEADER_BYTES, wide, at, low)
            v.write(buffer + HEADER_BYTES, wide, width + at, high)
            at += 1
        plan[JOB] += 8 * JOB_FIELDS
