"""Has a fork come between turns of the service thread, so that the child sees no half-done step.

It is compiled so that Ctrl-C cannot leave the turn taken.
"""

from cpython.pythread cimport PyThread_get_thread_ident

from ferrule._base.native cimport monotonic

from threading import RLock

cdef double PATIENCE = 1.0  # the service thread may need a lock that another fork handler holds


cdef class Gate:
    cdef readonly object turn
    cdef readonly unsigned long forks_begun, forks_ended
    cdef object right_of_way  # or a busy service thread would win every turn
    cdef set holders  # threads that have the turn for their fork

    def __init__(self):
        self.reset()

    def reset(self):
        """In the child, where the other threads are gone."""
        self.turn, self.right_of_way, self.holders = RLock(), RLock(), set()
        self.forks_ended = self.forks_begun

    def give_way(self):
        if self.forks_begun != self.forks_ended:
            with self.right_of_way:
                pass

    def before_fork(self):
        """Returns whether it got the turn."""
        cdef double deadline = monotonic() + PATIENCE
        self.forks_begun += 1
        if not self.right_of_way.acquire(timeout=PATIENCE):
            return False
        try:
            if not self.turn.acquire(timeout=max(0.0, deadline - monotonic())):
                return False
            self.holders.add(PyThread_get_thread_ident())
            return True
        finally:
            self.right_of_way.release()

    def after_fork(self):
        self.forks_ended += 1
        if PyThread_get_thread_ident() in self.holders:
            self.holders.remove(PyThread_get_thread_ident())
            self.turn.release()


gate = Gate()
