# Mutexes, and giving up the GIL only once that is worth it: winning it back can take 5 ms.

from cpython.pystate cimport PyThreadState
from posix.time cimport timespec


cdef extern from "<pthread.h>" nogil:
    ctypedef struct Mutex "pthread_mutex_t":  # all zeros is an unlocked one
        pass
    int lock "pthread_mutex_lock" (Mutex* mutex)
    int unlock "pthread_mutex_unlock" (Mutex* mutex)
    int pthread_mutex_trylock(Mutex* mutex)
    int pthread_mutex_timedlock(Mutex* mutex, timespec* deadline)

cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)

# Passed down by a Python thread. The background thread, which never has the GIL, passes NULL.
cdef struct Gil:
    PyThreadState* saved  # NULL while the thread has the GIL
    bint plans  # it will soon make the plans that receives wait for


cdef inline bint try_lock(Mutex* mutex) noexcept nogil:
    return pthread_mutex_trylock(mutex) == 0


cdef inline void drop_gil(Gil* gil) noexcept nogil:
    if gil != NULL and gil.saved == NULL:
        gil.saved = PyEval_SaveThread()


cdef inline void take_gil(Gil* gil) noexcept nogil:
    """Never under a mutex, or a thread that keeps the GIL would hold up whoever needs that."""
    if gil.saved != NULL:
        PyEval_RestoreThread(gil.saved)
        gil.saved = NULL
