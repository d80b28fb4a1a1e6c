"""How a thread that polls shares its core and the GIL.

Yielding is cheap beside a peer that yields too. Beside something that computes, each message would
wait out a time slice. So while long yields recur the core counts as crowded, and polls keep it.
"""

from cpython.exc cimport PyErr_CheckSignals
from posix.unistd cimport usleep

from ferrule._base.native cimport monotonic
from ferrule._base.system cimport sched_yield

cdef double IDLE_YIELD = 1.5e-6  # a yield that takes longer has run something else
cdef double YIELD_INTERVAL = 5e-6
cdef double TIME_SLICE = 1e-3
cdef int FEW = 16
cdef double CROWDED_FOR = 10e-3
cdef double MOST_KEPT = 250e-6  # idle; or two threads that poll long would crowd each other
cdef double BREATH_INTERVAL = 2e-3

cdef double next_yield = 0, next_breath = 0, crowded_until = 0
cdef int short_yields = FEW  # since the last long one


cdef void let_others_run(double now, double idle_since) noexcept:
    """Between polls. While nobody else wants the core, that is worth asking only now and then."""
    global next_yield
    cdef double after
    if now >= next_yield and (now >= crowded_until or now - idle_since > MOST_KEPT):
        with nogil:
            sched_yield()
        after = note_return(now)
        next_yield = after + YIELD_INTERVAL if after - now < IDLE_YIELD else 0


cdef int take_breath(double now) except -1:
    """While things move, since other threads need the GIL too."""
    global next_breath
    if now >= next_breath:
        if now < crowded_until:  # a lone yield is too brief for a thread on another core
            with nogil:
                usleep(1)
            note_return(now)
        else:
            let_others_run(now, now)
        next_breath = monotonic() + BREATH_INTERVAL
    return PyErr_CheckSignals()


cdef inline double note_return(double left) noexcept:
    global crowded_until, short_yields
    cdef double now = monotonic()
    if now - left > TIME_SLICE:
        if short_yields < FEW:
            crowded_until = now + CROWDED_FOR
        short_yields = 0
    elif short_yields < FEW:
        short_yields += 1
    return now
