"""Memory whose size nobody can change, since touching what the peer had cut off would kill us.

A Python that was built for an old glibc, as conda's is, has neither os.memfd_create nor the
constants for seals. Their values are the same on every architecture.
"""

from cpython.exc cimport PyErr_SetFromErrno

import fcntl
import os

cdef extern from "<sys/syscall.h>":
    enum:
        SYS_memfd_create

cdef extern from "<unistd.h>":
    long syscall(long number, ...)

cdef enum:
    CLOSE_ON_EXEC = 1
    ALLOW_SEALING = 2
    ADD_SEALS = 1033
    GET_SEALS = 1034
    SEALS = 7  # against shrinking, growing and further seals


def create(size):
    cdef int memory = syscall(SYS_memfd_create, <char*>b"ferrule", CLOSE_ON_EXEC | ALLOW_SEALING)
    if memory < 0:
        PyErr_SetFromErrno(OSError)
    try:
        os.ftruncate(memory, size)
        fcntl.fcntl(memory, ADD_SEALS, SEALS)
    except BaseException:
        os.close(memory)
        raise
    return memory


def is_sealed(memory, size):
    return fcntl.fcntl(memory, GET_SEALS) & SEALS == SEALS and os.fstat(memory).st_size == size
