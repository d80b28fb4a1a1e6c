"""Something that was started and ends once, with a value or an error.

Each method is one step under the GIL, so any thread may finish an operation or wait for it.
"""

cimport cython

from ferrule._base.errors import Error, fresh_copy


@cython.no_gc
cdef class Waiter:
    """Told when an operation ends, perhaps under a channel's lock: it only takes note."""

    cdef int wake(self, Operation operation) except -1:
        return 0


cdef class Callback(Waiter):
    cdef object function

    def __init__(self, function):
        self.function = function

    cdef int wake(self, Operation operation) except -1:
        self.function()
        return 0


# Allocating an object that the collector tracks can run finalizers, and so any code at all.
@cython.no_gc
cdef class Operation:
    @classmethod
    def __class_getitem__(cls, _item):
        return cls

    cpdef bint succeed(self, value=None) except -1:
        """Returns false, and changes nothing, if it has ended already."""
        if self.finished:
            return False
        self.value = value
        self.finish()
        return True

    cpdef bint fail(self, error) except -1:
        if self.finished:
            return False
        self.error = error
        self.finish()
        return True

    cdef int finish(self) except -1:
        cdef Waiter waiter = self.waiter
        cdef list others = self.more_waiters
        self.finished = True
        self.waiter = self.more_waiters = None
        if waiter is not None:
            waiter.wake(self)
        if others is not None:
            for waiter in others:
                waiter.wake(self)
        return 0

    cpdef add_waiter(self, Waiter waiter):
        cdef list spare
        if self.waiter is not None and self.more_waiters is None:
            spare = []  # first, since other threads may run while this is allocated
            if self.more_waiters is None:
                self.more_waiters = spare
        if self.finished:
            waiter.wake(self)
        elif self.waiter is None:
            self.waiter = waiter
        else:
            self.more_waiters.append(waiter)

    cpdef remove_waiter(self, Waiter waiter):
        if self.waiter is waiter:
            self.waiter = None
        elif self.more_waiters is not None and waiter in self.more_waiters:
            self.more_waiters.remove(waiter)

    cpdef result(self):
        """Takes the outcome of a finished operation."""
        if self.error is not None:
            raise fresh_copy(self.error)
        return self.value

    def cancel(self):
        """Stops it and returns true, or returns false if it has finished."""
        return self.fail(cancelled_error())

    def give_back(self):
        """It has finished, but its caller was interrupted and will not take the result."""

    def abandon(self):
        """Its caller was interrupted, whether or not it has finished."""
        if not self.cancel():
            self.give_back()

    def patience(self, limit):
        """How long to wait, given the caller's timeout. A poll must find what is already there."""
        return limit

    def describe(self):
        """What it is doing, to follow "timed out"."""
        return "waiting"


def finished():
    """For a call that had nothing to wait for."""
    cdef Operation operation = Operation.__new__(Operation)
    operation.finished = True
    return operation


def cancelled_error():
    return Error("the operation was cancelled")
