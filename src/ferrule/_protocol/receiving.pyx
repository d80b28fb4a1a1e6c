"""One receive, one message, and where the message's bytes land as receives come and go."""

cimport cython
from cpython.buffer cimport PyBuffer_Release
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from libc.string cimport memset

from ferrule._protocol.frames cimport table_size
from ferrule._base.storage cimport copy, new_bytearray

from ferrule._base.errors import ProtocolError


@cython.no_gc
cdef class Receive(Operation):
    def __dealloc__(self):
        self.let_go()

    cdef void let_go(self) noexcept:
        PyBuffer_Release(&self.view)

    cpdef result(self):
        if not self.posted:
            return Operation.result(self)
        if self.decode is None:
            return self.channel.collect(self)
        try:
            value = self.decode(self.channel.look_at(self))
        except BaseException as error:
            self.channel.give_back(self)
            if isinstance(error, ProtocolError):
                raise self.channel.break_off(error) from None
            raise
        self.channel.collect(self)
        return value

    def cancel(self):
        return not self.finished and self.channel.cancel_receive(self)

    def give_back(self):
        if self.posted:
            self.channel.give_back(self)

    def describe(self):
        tag = f" with tag {self.tag}" if self.tag else ""
        return f"waiting for a message{tag} from {self.channel.peer}"


@cython.no_gc
cdef class Landing:
    """Where the bytes of an incoming transfer go."""

    cdef Py_ssize_t window(self, char** into) except -1:
        """Points at the place for the next bytes, and returns how many fit there."""
        return 0

    cdef int advance(self, Py_ssize_t count) except -1:
        self.remaining -= count
        return 0

    cdef int commit(self) except -1:
        return 0

    cdef int withdraw(self) except -1:
        return 0


@cython.final
@cython.no_gc
cdef class Message(Landing):
    cdef Py_ssize_t filled(self) noexcept:
        return max(0, self.size - self.remaining)

    cdef Py_ssize_t window(self, char** into) except -1:
        cdef Py_ssize_t table_left = self.remaining - self.size
        if table_left > 0:
            if self.table is None:
                self.table = new_bytearray(table_left)
            into[0] = PyByteArray_AS_STRING(self.table) + table_size(self.parts) - table_left
            return table_left
        self.place()
        if self.in_user_buffer:
            into[0] = <char*>self.receiver.view.buf + self.filled()
        elif type(self.store) is bytearray:
            into[0] = PyByteArray_AS_STRING(self.store) + self.filled()
        else:
            while not self.part_left:
                self.add_part()
            part = self.store[-1]
            into[0] = PyByteArray_AS_STRING(part) + PyByteArray_GET_SIZE(part) - self.part_left
            return self.part_left
        return self.remaining

    cdef int advance(self, Py_ssize_t count) except -1:
        self.remaining -= count
        if self.remaining < self.size:
            self.part_left -= count
        elif self.remaining == self.size and count:
            # Not yet an error: what follows a sender's withdrawal is zeros, or stale memory.
            self.discards = self.table_flaw() is not None
        return 0

    cdef int commit(self) except -1:
        if self.discards:
            flaw = self.table_flaw()
            raise ProtocolError(f"its parts add up to {flaw} than the {self.size} bytes it sent")
        self.whole = True
        return 0

    cdef str table_flaw(self):
        cdef uint64_t* sizes = <uint64_t*>PyByteArray_AS_STRING(self.table)
        cdef uint64_t left = self.size
        cdef Py_ssize_t index
        for index in range(self.parts):
            if sizes[index] > left:
                return "more"
            left -= sizes[index]
        return "less" if left else None

    cdef int place(self) except -1:
        """Put off until the first byte, so that an offer costs no memory."""
        if self.store is not None or self.in_user_buffer:
            return 0
        if self.parts > 0 and (self.receiver is None or self.receiver.mode == PARTS):
            self.store, self.part_left = [], 0
        else:
            self.store = new_bytearray(self.size)
        return 0

    cdef int add_part(self) except -1:
        """One at a time, since even an empty buffer takes a page."""
        cdef Py_ssize_t size = (<uint64_t*>PyByteArray_AS_STRING(self.table))[len(self.store)]
        self.store.append(new_bytearray(size))
        self.part_left = size
        return 0

    cdef void wipe(self) noexcept:
        """It will never be whole. A loan may have been read after its buffer was reused."""
        if self.in_user_buffer:
            memset(self.receiver.view.buf, 0, self.filled())

    cdef int copy_to(self, char* into) except -1:
        cdef Py_ssize_t left = self.filled(), size
        if type(self.store) is bytearray:
            copy(into, PyByteArray_AS_STRING(self.store), left)
        elif self.store is not None:
            for part in <list>self.store:
                size = min(PyByteArray_GET_SIZE(part), left)
                copy(into, PyByteArray_AS_STRING(part), size)
                into += size
                left -= size
        return 0

    cdef int bind(self, Receive receiver) except -1:
        self.receiver = receiver
        if receiver.mode == INTO:
            self.copy_to(<char*>receiver.view.buf)
            self.store = None
            self.in_user_buffer = True
        return 0

    cdef int unbind(self) except -1:
        """What has landed in the user's buffer moves to one of ours, where the rest will follow."""
        if self.in_user_buffer and self.filled():
            self.store = new_bytearray(self.size)
            copy(PyByteArray_AS_STRING(self.store), <char*>self.receiver.view.buf, self.filled())
        self.in_user_buffer = False
        self.receiver = None
        return 0

    cdef object contents(self, Mode mode, Py_buffer* view):
        """What a receive of a whole message returns."""
        cdef Py_ssize_t index, start = 0, size
        if mode == INTO:
            self.copy_to(<char*>view.buf)
            return self.size
        self.place()
        if type(self.store) is list:
            if mode == PARTS:
                while len(self.store) < self.parts:
                    self.add_part()
                return self.store
            joined = new_bytearray(self.size)
            self.copy_to(PyByteArray_AS_STRING(joined))
            return joined
        if mode == WHOLE:
            return self.store
        if self.parts < 0:
            return [self.store]
        parts = []
        for index in range(self.parts):
            size = (<uint64_t*>PyByteArray_AS_STRING(self.table))[index]
            parts.append(self.store[start:start + size])
            start += size
        return parts
