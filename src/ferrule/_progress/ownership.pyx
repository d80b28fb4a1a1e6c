"""Who drives a connection: reads it, writes it, and wakes the others when their operations end.

Whoever waits takes it over, which saves a wake-up for each message. It is handed over to the
background when its caller has stayed away for a tick, when its loop is held up, when a thread
leaves others parked, and when a caller that is leaving would keep the peer's gets waiting.
"""

cdef Owner MOVES[6][4]
# In each row: from BACKGROUND, CALLER, THREAD and LOOP.
MOVES[<int>THREAD_POLLS][:] = [CALLER, CALLER, CALLER, CALLER]
MOVES[<int>TASK_POLLS][:] = [CALLER, CALLER, UNCHANGED, UNCHANGED]
MOVES[<int>THREAD_PARKS][:] = [THREAD, THREAD, UNCHANGED, THREAD]
MOVES[<int>TASK_PARKS][:] = [LOOP, LOOP, UNCHANGED, LOOP]
MOVES[<int>LAST_TASK_RESUMES][:] = [UNCHANGED, UNCHANGED, UNCHANGED, CALLER]
MOVES[<int>TO_BACKGROUND][:] = [UNCHANGED, BACKGROUND, BACKGROUND, BACKGROUND]


cdef Owner owner_after(Move move, Owner owner) noexcept nogil:
    return MOVES[<int>move][<int>owner]
