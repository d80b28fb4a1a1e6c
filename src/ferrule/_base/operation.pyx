"""Something that was started and ends once, with a value or an error.

Any thread may finish an operation or wait for it.
"""

cimport cython

from ferrule._base.completion cimport complete
from ferrule._base.native cimport exchange

from ferrule._base.errors import Error, fresh_copy


@cython.no_gc
cdef class Operation:
    @classmethod
    def __class_getitem__(cls, _item):
        return cls

    @property
    def finished(self):
        return self.is_finished()

    cpdef bint succeed(self, value=None) except -1:
        """Returns false, and changes nothing, if it has ended already."""
        if not claim(self):
            return False
        self.value = value
        complete(&self.completion)
        self.run_callbacks()
        return True

    cpdef bint fail(self, error) except -1:
        if not claim(self):
            return False
        self.error = error
        complete(&self.completion)
        self.run_callbacks()
        return True

    def add_callback(self, callback):
        """It is called once the operation has ended, on any thread, so it should only take note."""
        cdef list empty = []
        with cython.critical_section(self):
            if self.callbacks is None:
                self.callbacks = empty
            self.callbacks.append(callback)
        if self.is_finished():
            self.run_callbacks()

    cdef int run_callbacks(self) except -1:
        cdef list callbacks
        with cython.critical_section(self):
            callbacks, self.callbacks = self.callbacks, None
        if callbacks is not None:
            for callback in callbacks:
                callback()
        return 0

    cpdef result(self):
        """Takes the outcome of a finished operation."""
        if self.error is not None:
            raise fresh_copy(self.error)
        return self.value

    def done(self):
        """Whether it has finished, as the application asks."""
        return self.is_finished()

    def cancel(self):
        """Stops it and returns true, or returns false if it has finished."""
        return self.fail(cancelled_error())

    def give_back(self):
        """It has finished, but its caller was interrupted and will not take the result."""

    def abandon(self):
        """Its caller was interrupted, whether or not it has finished."""
        if not self.cancel():
            self.give_back()

    def drop(self):
        """The application has let go of it."""

    def check_not_forked(self):
        """Raises if it would never end, because what carries it out stayed in the parent."""

    def patience(self, limit):
        """How long to wait, given the caller's timeout. A poll must find what is already there."""
        return limit

    def describe(self):
        """What it is doing, to follow "timed out"."""
        return "waiting"

    def hindrance(self):
        """What holds it up, if that is known, to follow `describe`."""
        return ""

    def state(self):
        if not self.is_finished():
            return "under way"
        return "done" if self.error is None else "failed"


cdef bint claim(Operation operation) noexcept:
    if not exchange(&operation.claimed, True):
        return True
    while not operation.is_finished():  # without a GIL, the winner may be a few steps behind
        pass
    return False


def finished():
    """For a call that had nothing to wait for."""
    cdef Operation operation = Operation.__new__(Operation)
    operation.claimed = operation.completion.finished = True
    return operation


def cancelled_error():
    return Error("the operation was cancelled")
