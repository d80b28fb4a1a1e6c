"""What a link does unless its transport knows better. The interface is described in link.pxd."""

from ferrule._protocol.copying cimport copy_from_peer, copy_past_cache


cdef class Link:
    def __cinit__(self):
        self.fd = -1

    cdef Py_ssize_t write(self, iovec* pieces, int count) except -1:
        return 0

    cdef Py_ssize_t peek(self, char** data) except -1:
        return 0

    cdef int consume(self, Py_ssize_t count) except -1:
        return 0

    cdef Py_ssize_t read(self, char* into, Py_ssize_t room, Py_ssize_t total) except -1:
        cdef char* data
        cdef Py_ssize_t count = min(self.peek(&data), room)
        if count == 0:
            return 0
        if total >= BEYOND_CACHE:
            copy_past_cache(into, data, count)
        else:
            copy_from_peer(into, data, count)
        self.consume(count)
        return count

    cdef bint work(self) except -1:
        return False

    cdef int arm(self, bint writing) except -1:
        return 0

    cdef int drain(self) except -1:
        return 0

    cdef Py_ssize_t size_to_lend(self, Py_ssize_t size, Py_ssize_t total,
                                 bint waited_for) except -1:
        return min(size, self.max_loan)

    cdef void note_moved(self, Py_ssize_t size) noexcept:
        pass

    cdef bint lend(self, char* data, Py_ssize_t size, uint64_t* key) except -1:
        return False

    cdef int recall(self) except -1:
        return 0

    cdef int reclaim(self) except -1:
        return 0

    cdef int prepare_fetch(self, char* into, Py_ssize_t room) except -1:
        return 0

    cdef Py_ssize_t fetch(self, char* into, uint64_t address, uint64_t key,
                          Py_ssize_t size) except -1:
        return REFUSED

    cdef int stop_fetch(self) except -1:
        return 0

    cdef int call_off_fetch(self) except -1:
        self.fetch_pending = False
        return self.stop_fetch()

    cdef object share(self, char* data, Py_ssize_t size, bint writable, uint64_t* key):
        return None

    cdef int unshare(self, handle) except -1:
        return 0

    cdef bint start_access(self, owner, char* local, uint64_t address, uint64_t key,
                           Py_ssize_t size, bint writing) except -1:
        return False

    cdef object finished_access(self):
        return None

    cdef int stop_access(self, owner) except -1:
        return 0

    cdef bint lagged(self) noexcept:
        return False

    cdef bint delivered(self) except -1:
        return True

    cdef int check(self, double now) except -1:
        return 0

    cpdef close(self):
        pass

    cpdef disown(self):
        self.close()
