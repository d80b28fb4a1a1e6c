"""As much of CuPy as ferrule uses, on a device that punishes mistakes.

Its addresses lie in PROT_NONE pages, so a host access crashes. Nothing that is queued on a stream
happens until somebody waits for it, so a missed wait gives wrong bytes.
"""

import collections
import contextlib
import ctypes
import mmap
import threading
import types
import weakref

import numpy as np

PROT_NONE = 0
_local = threading.local()
streams = weakref.WeakSet()
counts = collections.Counter()
pinned = []  # the size of each allocation
hooks = []  # called with the name of each thing that is asked of the device


def _ask(what):
    assert threading.current_thread().name != "ferrule", "the service thread called the device"
    counts[what] += 1
    for hook in hooks:
        hook(what)


def _address(array):
    return array.__array_interface__["data"][0]


def _host_bytes(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), "u1")


class Stream:
    def __init__(self, non_blocking=False):
        self.queue, self.queued, self.ran = collections.deque(), 0, 0
        self._running = threading.RLock()
        streams.add(self)

    def add(self, work):
        self.queue.append(work)
        self.queued += 1

    def run_until(self, count):
        while self.ran < count:
            with self._running:
                if self.ran < count:
                    self.queue.popleft()()
                    self.ran += 1

    def synchronize(self):
        with self._running:
            self.run_until(self.ran + len(self.queue))

    def __enter__(self):
        vars(_local).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *_):
        _local.stack.pop()


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._stream, self._count = None, 0

    def record(self, stream):
        self._stream, self._count = stream, stream.queued

    def synchronize(self):
        self._stream.run_until(self._count)


default_stream = Stream()


def get_current_stream():
    return (vars(_local).get("stack") or [default_stream])[-1]


def alloc_pinned_memory(size):
    _ask("pin")
    pinned.append(size)
    return bytearray(b"\xee") * size


class Pointer:
    def __init__(self, array):
        self._items = array.items
        self.ptr = _address(array.items) + array.shift

    def copy_to_host_async(self, address, size, stream):
        _ask("download")
        flat = self._flat(size)
        stream.add(lambda: np.copyto(_host_bytes(address, size), flat))

    def copy_from_host_async(self, address, size, stream):
        _ask("upload")
        flat = self._flat(size)
        stream.add(lambda: np.copyto(flat, _host_bytes(address, size)))

    def _flat(self, size):
        assert self._items.flags.c_contiguous and self._items.nbytes == size
        return self._items.reshape(-1).view("u1")


class ndarray:
    device = types.SimpleNamespace(id=0)

    def __init__(self, items, pages, shift):
        self.items, self.pages, self.shift = items, pages, shift
        for name in "shape", "strides", "dtype", "size", "nbytes", "flags":
            setattr(self, name, getattr(items, name))

    @property
    def data(self):
        return Pointer(self)

    @property
    def __cuda_array_interface__(self):
        return {"data": (self.data.ptr, False)}

    def _of(self, items):
        assert not items.size or np.may_share_memory(items, self.items), "a view became a copy"
        return ndarray(items, self.pages, self.shift)

    def view(self, dtype):
        return self._of(self.items.view(dtype))

    def reshape(self, *shape):
        return self._of(self.items.reshape(*shape))

    def transpose(self, axes):
        return self._of(self.items.transpose(axes))

    @property
    def T(self):
        return self._of(self.items.T)

    def __getitem__(self, index):
        if not isinstance(index, ndarray):
            return self._of(self.items[index])
        _ask("gather")
        result = empty((index.size, *self.shape[1:]), self.dtype)
        get_current_stream().add(lambda: np.copyto(result.items, self.items[index.items]))
        return result

    def __setitem__(self, index, value):
        if isinstance(index, ndarray):
            _ask("scatter")
            index = index.items
        get_current_stream().add(lambda: self.items.__setitem__(index, value.items))

    def get(self):
        get_current_stream().synchronize()
        return self.items.copy()


def empty(shape, dtype):
    _ask("allocate")
    items = np.empty(shape, dtype)
    items.reshape(-1).view("u1")[:] = 0xDD
    pages = mmap.mmap(-1, items.nbytes + 1, flags=mmap.MAP_PRIVATE, prot=PROT_NONE)
    return ndarray(items, pages, _address(np.frombuffer(pages, "u1")) - _address(items))


def asarray(host):
    result, values = empty(host.shape, host.dtype), host.copy()
    get_current_stream().add(lambda: np.copyto(result.items, values))
    return result


def ascontiguousarray(array):
    if array.flags.c_contiguous:
        return array
    result = empty(array.shape, array.dtype)
    result[...] = array
    return result


cuda = types.SimpleNamespace(
    Device=contextlib.nullcontext,
    Event=Event,
    Stream=Stream,
    alloc_pinned_memory=alloc_pinned_memory,
    get_current_stream=get_current_stream,
)
