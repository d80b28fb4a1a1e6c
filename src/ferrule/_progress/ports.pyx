"""The compiled halves of `send`, `recv` and `recv_into`, for both fronts.

A call that succeeds at once makes no operation.
"""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from ferrule._progress.channel cimport Channel
from ferrule._progress.share cimport share_end, share_left
from ferrule._progress.waiting cimport check_timeout, finish, poll_for
from ferrule._base.buffers cimport check_tag, hold_contiguous
from ferrule._base.native cimport monotonic
from ferrule._base.operation cimport Operation
from ferrule._protocol.receiving cimport INTO, PARTS, WHOLE, Mode, Receive

from ferrule._base.operation import finished

cdef object ZERO = 0
cdef dict MODES = {"whole": WHOLE, "into": INTO, "parts": PARTS}


cdef inline double seconds(timeout) except -1:
    return INFINITY if timeout is None else check_timeout(timeout)


cdef inline uint64_t tag_number(tag) except? 1:
    return 0 if tag is ZERO else check_tag(tag)


cdef inline object take(Channel channel, uint64_t tag, Mode mode, buffer, double limit, bint task):
    cdef Py_buffer view
    channel.latest = NULL
    if mode == INTO:
        hold_contiguous(buffer, &view, True)
    elif buffer is not None:
        return None
    try:
        contents = channel.take(tag, mode, &view, limit)
        if contents is not None:
            return contents
        if task:
            limit = min(limit, share_end() - monotonic())
        return poll_for(channel, tag, mode, &view, limit, task)
    finally:
        if mode == INTO:
            PyBuffer_Release(&view)


cdef class Sender:
    """The base of the blocking connection. A `send` in Python would take twice as long."""

    cdef Channel channel

    def __init__(self, Channel channel):
        self.channel = channel

    def send(self, data, *, tag=0, timeout=None):
        """Sends the bytes of any buffer. It waits while the peer holds `max_buffered` unread.

        After a timeout the peer never receives the message. Raises `MessageTooLarge` if it is
        over the peer's `max_message_size`.
        """
        seconds(timeout)
        operation = self.channel.send_buffer(data, tag_number(tag), True)
        if operation is not None:
            finish(operation, timeout)


@cython.final
cdef class Port:
    """Receiving is spelt `port[buffer:tag:timeout]`, not as a call: Python raises a pending
    Ctrl-C as a call into C returns, which would drop the message, but it lets a subscript's value
    through. A slice is cheaper to make than a tuple.
    """

    cdef Channel channel
    cdef Mode mode

    def __init__(self, Channel channel, str kind):
        self.channel = channel
        self.mode = MODES[kind]

    def __getitem__(self, slice arguments not None):
        buffer, tag, timeout = arguments.start, arguments.stop, arguments.step
        cdef uint64_t number = tag_number(tag)
        contents = take(self.channel, number, self.mode, buffer, seconds(timeout), False)
        if contents is None:
            return finish(self.channel.post(number, self.mode, buffer, True), timeout)
        return contents

    def start_receive(self, buffer, tag, timeout):
        """For a task: the message, or an operation to await."""
        cdef uint64_t number = tag_number(tag)
        cdef double limit = seconds(timeout)
        cdef bint dry = False
        if share_left():
            contents = take(self.channel, number, self.mode, buffer, limit, True)
            if contents is not None:
                return contents
            dry = self.mode != PARTS and self.channel.only_lacks_input()
        cdef Receive receive = self.channel.post(number, self.mode, buffer, True)
        receive.found_link_dry = dry
        return receive

    def start_send(self, data, tag, timeout):
        """For a task: None, or an operation to await."""
        seconds(timeout)
        cdef Operation operation = self.channel.send_buffer(data, tag_number(tag), True)
        return operation if operation is not None or share_left() else finished()
