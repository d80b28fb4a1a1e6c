"""The compiled halves of `send` and the receives, for both APIs.

A call that succeeds at once makes no operation.
"""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ferrule._base.buffers cimport CONTIGUOUS, WRITABLE, check_tag, hold, is_plain
from ferrule._base.native cimport monotonic
from ferrule._base.operation cimport Operation
from ferrule._base.threads cimport Gil, take_gil
from ferrule._progress.channel cimport Channel
from ferrule._progress.ownership cimport CALLER
from ferrule._progress.polling cimport Blocked, Thread, attend, await_input, this_thread
from ferrule._progress.receives cimport INTO, WHOLE, Form, post
from ferrule._progress.sends cimport send_buffer
from ferrule._progress.timeslice cimport slice_end, slice_left
from ferrule._progress.waiting cimport check_timeout, finish
from ferrule._protocol.frames cimport MAX_EAGER
from ferrule._protocol.message cimport Message
from ferrule._protocol.reader cimport EMPTY, NEEDS_OPERATION
from ferrule._protocol.session cimport DRAINING

from ferrule._base.operation import finished


cdef extern from "Python.h":
    PyObject* new_bytearray "PyByteArray_FromStringAndSize" (char* data, Py_ssize_t size)
    void PyErr_Clear()

cdef object ZERO = 0
cdef object NO_BUFFER = object()


cdef inline double seconds(timeout) except -1:
    return INFINITY if timeout is None else check_timeout(timeout)


cdef inline uint64_t tag_number(tag) except? 1:
    return 0 if tag is ZERO else check_tag(tag)


cdef inline bint land(char* data, size_t size, Py_buffer* view, PyObject** made) noexcept:
    """Making a bytearray runs no Python code, so it may be done under the lock."""
    if view != NULL:
        if size > <size_t>view.len:
            return False
        if size:
            memcpy(view.buf, data, size)
        return True
    made[0] = new_bytearray(data, size)
    if made[0] == NULL:
        PyErr_Clear()
    return made[0] != NULL


cdef inline Py_ssize_t take_once(Channel channel, uint64_t tag, Py_buffer* view, PyObject** made,
                                 bint attends, bint is_task) noexcept:
    """Returns the size of the message that it took."""
    cdef Gil gil = Gil(NULL, False)
    cdef Py_ssize_t size = NEEDS_OPERATION
    cdef Message* message
    cdef char* data
    channel.enter(&gil)
    if gil.saved != NULL or channel.session.aborted:
        pass
    elif channel.session.inbox.mailboxes.count and (
        message := channel.session.inbox.peek_complete(tag)
    ) != NULL:
        if message.size <= MAX_EAGER and land(message.memory, message.size, view, made):
            size = message.size
            channel.session.inbox.take_complete(message)
        if attends:  # so that the queue runs dry, and messages come straight from the stream
            attend(channel, this_thread(), True)
    elif channel.session.state < DRAINING:
        if attends:
            if channel.owner != CALLER or channel.sleepers:
                attend(channel, this_thread(), is_task)
            channel.attended = True
        size = channel.session.reader.peek_eager(tag, &data)
        if size >= 0 and land(data, size, view, made):
            channel.session.reader.take_eager(tag, size)
        elif size >= 0 or channel.session.is_busy():
            size = NEEDS_OPERATION
        channel.arrivals = channel.session.inbox.last_number
    channel.leave()
    take_gil(&gil)
    return size


cdef object take(Channel channel, uint64_t tag, buffer, double limit, bint is_task):
    """A small message that has come or soon does, as `recv` or `recv_into` gives it; or None."""
    cdef Py_buffer held
    cdef Py_buffer* view = NULL
    cdef PyObject* made = NULL
    cdef Py_ssize_t size
    cdef double deadline = INFINITY
    channel.check_not_forked()
    if buffer is not NO_BUFFER:
        if not is_plain(buffer):
            return None
        hold(buffer, &held, WRITABLE | CONTIGUOUS)
        view = &held
    size = take_once(channel, tag, view, &made, limit > 0, is_task)
    if size == EMPTY and limit > 0:
        if limit < INFINITY:
            deadline = monotonic() + limit
        if await_input(channel, min(deadline, slice_end()) if is_task else deadline, is_task):
            size = take_once(channel, tag, view, &made, True, is_task)
    if view != NULL:
        PyBuffer_Release(view)
        return size if size >= 0 else None
    if size < 0:
        return None
    message = <object>made
    Py_DECREF(message)
    return message


cdef object receive(Channel channel, uint64_t tag, Form form, argument, timeout):
    cdef Thread* thread = this_thread()
    cdef Blocked blocked = Blocked(<void*>channel, tag, thread.blocked)
    check_not_nested(channel, tag)
    thread.blocked = &blocked
    try:
        return finish(post(channel, tag, form, argument, True), timeout)
    finally:
        thread.blocked = blocked.outer


cpdef int check_not_nested(Channel channel, tag) except -1:
    """The outer receive would hold the tag's queue until the inner one had returned."""
    cdef Blocked* blocked = this_thread().blocked
    while blocked != NULL:
        if blocked.channel == <void*>channel and blocked.tag == tag:
            raise RuntimeError(
                f"a signal handler or finalizer tried to receive on tag {tag} while its thread was "
                "receiving on that tag; use another tag"
            )
        blocked = blocked.outer
    return 0


cdef class Sender:
    """The base of the blocking connection. A `send` in Python would take twice as long."""

    cdef Channel channel

    def __init__(self, Channel channel):
        self.channel = channel

    def send(self, data, *, tag=0, timeout=None):
        """Sends the bytes of a buffer, array or tensor. They arrive even if this process then ends.

        It waits while the peer holds `max_buffered` unread. After a timeout the peer never
        receives the message. Raises `MessageTooLarge` if it is over the peer's `max_message_size`.
        """
        seconds(timeout)
        operation = send_buffer(self.channel, data, tag_number(tag))
        if operation is not None:
            finish(operation, timeout)


@cython.final
cdef class Receiver:
    """Receives in one form. `receiver[argument:tag:timeout]` blocks: `waiting.Performer` says why
    that is a subscript, and a slice is cheaper to make than a tuple.
    """

    cdef Channel channel
    cdef Form form

    def __init__(self, Channel channel, Form form):
        self.channel, self.form = channel, form

    def __getitem__(self, slice arguments not None):
        argument, tag, timeout = arguments.start, arguments.stop, arguments.step
        cdef uint64_t number = tag_number(tag)
        cdef double limit = seconds(timeout)
        if self.form == WHOLE or self.form == INTO:
            buffer = argument if self.form == INTO else NO_BUFFER
            if (message := take(self.channel, number, buffer, limit, False)) is not None:
                return message
        return receive(self.channel, number, self.form, argument, timeout)

    def start(self, argument, tag, timeout):
        """For a task: what `recv` or `recv_into` returns, or else an operation to await."""
        cdef uint64_t number = tag_number(tag)
        cdef double limit = seconds(timeout)
        if (self.form == WHOLE or self.form == INTO) and slice_left():
            buffer = argument if self.form == INTO else NO_BUFFER
            if (message := take(self.channel, number, buffer, limit, True)) is not None:
                return message
        return post(self.channel, number, self.form, argument, True)


def start_awaited_send(Channel channel, data, tag, timeout):
    """For a task: None, or an operation to await."""
    seconds(timeout)
    cdef Operation operation = send_buffer(channel, data, tag_number(tag))
    return operation if operation is not None or slice_left() else finished()
