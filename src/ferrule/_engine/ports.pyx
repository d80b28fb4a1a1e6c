"""The compiled halves of `send`, `recv` and `recv_into`, for both fronts.

A call that succeeds at once makes no operation.
"""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from ferrule._engine.channel cimport Channel
from ferrule._engine.share cimport others_ready, share_end, share_left
from ferrule._engine.waiting cimport (
    channels_to_drive, check_timeout, finish, poll_for, spin_for, spin_for_any,
)
from ferrule._protocol.buffers cimport check_tag, hold_contiguous
from ferrule._protocol.native cimport monotonic
from ferrule._protocol.operation cimport Operation
from ferrule._protocol.receiving cimport INTO, PARTS, WHOLE, Mode
from ferrule._transports.gather cimport push_all

from ferrule._protocol.operation import finished

cdef object ZERO = 0
cdef dict MODES = {"whole": WHOLE, "into": INTO, "parts": PARTS}
cdef double LONG_WAIT = 1.0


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
        if share_left():
            contents = take(self.channel, number, self.mode, buffer, limit, True)
            if contents is not None:
                return contents
        return self.channel.post(number, self.mode, buffer, True)

    def start_send(self, data, tag, timeout):
        """For a task: None, or an operation to await."""
        seconds(timeout)
        cdef Operation operation = self.channel.send_buffer(data, tag_number(tag), True)
        return operation if operation is not None or share_left() else finished()


cdef bint leaves_to_driver(Channel channel, Operation operation, double limit) except -1:
    """Whether the task should sleep without taking a turn itself."""
    if limit and channel.waits_in_line(operation):
        return True
    if limit < LONG_WAIT:  # which might end before the driver reached a message that has arrived
        return False
    # One turn of another's transfer can take many shares.
    return others_ready() and channel.midway() and not channel.transfers_for(operation)


def hurry(Operation operation, double limit, bint again):
    """Drives it for what is left of the task's share of the loop.

    Returns whether the share ran out while things were moving for it.
    """
    cdef Channel channel = operation.channel
    cdef uint64_t moves
    if operation.finished or channel is None:
        return False
    if leaves_to_driver(channel, operation, limit):
        if not others_ready():
            push_all()
        return False
    if not again:
        channel.latest = <void*>operation
    elif not channel.favours(operation):
        return False
    moves = channel.moves
    if spin_for(operation, min(share_end(), monotonic() + limit), True):
        return False
    return channel.moves != moves and monotonic() >= share_end()


def hurry_any(list operations, double limit):
    """Returns the channels worth watching."""
    channels = channels_to_drive(operations)
    spin_for_any(operations, channels, min(share_end(), monotonic() + limit), True)
    return channels
