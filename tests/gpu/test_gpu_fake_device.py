"""What needs a device that can be held up, made to fail, and watched."""

import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import ferrule
from tests.gpu import fake_cupy
from tests.gpu.values import LARGE, LITTLE_CREDIT, RING, noise, same, until


def hold_up_stream():
    """Until the event is set."""
    gate = threading.Event()
    fake_cupy.get_current_stream().add(lambda: gate.wait(60))
    return gate


def hold_up_at(what, number):
    """The first event is set when the device is asked that, and the second lets it go on."""
    reached, gate = threading.Event(), threading.Event()
    number += fake_cupy.counts[what]

    def hook(asked):
        if asked == what and fake_cupy.counts[what] == number:
            reached.set()
            gate.wait(60)

    fake_cupy.hooks.append(hook)
    return reached, gate


def fail_at(what, number):
    number += fake_cupy.counts[what]

    def hook(asked):
        if asked == what and fake_cupy.counts[what] == number:
            raise MemoryError("out of device memory")

    fake_cupy.hooks.append(hook)


def zeros(size):
    array = fake_cupy.empty(size, "u1")
    array.items[:] = 0
    return array


def resident(values):
    array = zeros(len(values))
    array.items[:] = values
    return array


def copies_in_flight():
    return sum(len(s.queue) for s in fake_cupy.streams if s is not fake_cupy.default_stream)


def run(code):
    return subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode


def test_the_fake_crashes_on_a_host_access_and_lands_copies_late():
    array = fake_cupy.asarray(noise(10))
    assert not same(array.items, noise(10)) and same(array.get(), noise(10))
    code = (
        "import ctypes, resource; from tests.gpu.fake_cupy import empty\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "array = empty(9, 'u1'); ctypes.string_at(array.data.ptr, 1)"
    )
    assert run(code) == -11


def test_host_memory_loads_no_device_code():
    code = (
        "import sys, ferrule, numpy, concurrent.futures as futures\n"
        "listener = ferrule.listen('127.0.0.1:0')\n"
        "far = futures.ThreadPoolExecutor().submit(listener.accept)\n"
        "near = ferrule.connect(listener.address); near.send_tree([numpy.ones(3)])\n"
        "far.result().recv_tree(into=[numpy.zeros(3)])\n"
        "sys.exit(bool({'torch', 'cupy', 'ferrule._base.gpu'} & set(sys.modules)))"
    )
    assert run(code) == 0


def test_an_unknown_device_is_refused_and_the_message_stays(fake, connect):
    class Foreign:
        __cuda_array_interface__ = property(lambda _: {})

    near, far = connect()
    far.send(b"kept")
    for call in near.send, near.recv_into, near.expose, near.send_tree:
        with pytest.raises(TypeError, match="PyTorch and CuPy"):
            call(Foreign())
    assert near.recv() == b"kept"


def test_a_transfer_pins_one_ring_and_lets_go_of_its_array(fake, connect):
    near, far = connect(**LITTLE_CREDIT)
    source, target = resident(noise(3 * LARGE)), zeros(3 * LARGE)
    sending = far.isend(source)
    near.recv_into(target)
    sending.wait()
    assert fake_cupy.pinned == [RING, RING]
    assert near.stats()["bytes_buffered"] == 0 and same(target.items, source.items)
    memory = [weakref.ref(source.items), weakref.ref(target.items)]
    del source, target
    until(lambda: all(each() is None for each in memory))


def test_a_batch_is_one_gather_and_one_scatter_for_each_chunk(fake, connect):
    near, far = connect()
    pages = np.random.default_rng(0).permutation(2 * RING // 1024) * 1024
    exposed, target = resident(noise(2 * RING)), zeros(2 * RING)
    with far.expose(exposed) as region:
        near.get_many(region.key, pages, 1024, into=target, at=pages)
    assert same(target.items, exposed.items)
    assert [fake_cupy.counts[what] for what in ("gather", "scatter")] == [8, 8]
    assert [fake_cupy.counts[what] for what in ("download", "upload")] == [8, 8]


def test_a_send_times_out_behind_a_busy_stream(fake, connect):
    near, far = connect()
    with fake.new_stream():
        gate = hold_up_stream()
        with pytest.raises(TimeoutError):
            near.send(zeros(100), timeout=0.02)
    gate.set()
    near.send(b"next")
    assert far.recv() == b"next" and not fake_cupy.counts["download"]


def test_a_send_that_waits_for_its_stream_holds_up_only_its_tag(fake, connect):
    near, far = connect()
    with fake.new_stream():
        gate = hold_up_stream()
        sends = [near.isend(resident(noise(100))), near.isend(b"second")]
    near.send(b"other", tag=1)
    assert far.recv(tag=1) == b"other" and not any(send.done() for send in sends)
    gate.set()
    assert [far.recv(), far.recv()] == [bytes(noise(100)), b"second"]


@pytest.mark.parametrize("form", ["buffer", "tree"])
def test_a_receive_that_is_cancelled_midway_keeps_its_message(fake, connect, form):
    near, far = connect(**LITTLE_CREDIT)
    values, target = noise(2 * LARGE), zeros(2 * LARGE)
    reached, gate = hold_up_at("upload", 6)
    if form == "tree":
        receiving, sending = near.irecv_tree(into=[target]), far.isend_tree([values])
    else:
        receiving, sending = near.irecv_into(target), far.isend(values)
    assert reached.wait(60)
    threading.Timer(0.02, gate.set).start()
    # If this thread is held up until the message has all come, it is given back.
    getattr(receiving, "target", receiving)._operation.abandon()
    assert fake_cupy.counts["download"] and not copies_in_flight()
    target.items[:] = 0
    assert bytes(near.recv_tree()[0] if form == "tree" else near.recv()) == bytes(values)
    sending.wait()
    assert not target.items.any()


def test_a_finished_receive_that_is_dropped_gives_its_message_back(fake, connect):
    near, far = connect()
    values = noise(LARGE)
    receiving = near.irecv_into(zeros(LARGE))
    far.send(values)
    far.flush()
    del receiving
    assert fake_cupy.counts["download"] and near.recv() == bytes(values)


def test_a_message_given_back_stays_ahead_of_one_that_is_being_staged(fake, connect):
    near, far = connect()
    values = noise(2 * LARGE)
    first, second = near.irecv(), near.irecv_into(zeros(2 * LARGE))
    far.send(b"first")
    reached, gate = hold_up_at("download", 8)
    sending = far.isend(resident(values))
    assert reached.wait(60)
    until(lambda: fake_cupy.counts["upload"] > 2)
    del first
    assert second.cancel()
    gate.set()
    assert [near.recv(), near.recv()] == [b"first", bytes(values)]
    sending.wait()


def test_a_receive_outlives_a_message_that_is_withdrawn(fake, connect):
    near, far = connect()
    values, target = noise(LARGE, seed=1), zeros(2 * LARGE)
    receiving = near.irecv_into(target)
    fail_at("download", 8)
    with pytest.raises(ferrule.Error, match=r"cuda:0 failed.*out of device memory"):
        far.send(resident(noise(2 * LARGE)))
    far.send(values)
    assert receiving.wait() == LARGE and same(target.items[:LARGE], values)


@pytest.mark.parametrize(
    ("size", "what", "number"),
    [(100, "pin", 1), (100, "upload", 1), (LARGE, "upload", 1), (LARGE, "upload", 6)],
)
def test_a_device_that_fails_loses_no_message(fake, connect, size, what, number):
    near, far = connect(**LITTLE_CREDIT)
    values, target = noise(size), zeros(size)
    sending = far.isend(values)
    fail_at(what, number)
    with pytest.raises(ferrule.Error, match="out of device memory"):
        near.recv_into(target)
    assert not copies_in_flight()
    assert near.recv_into(target) == size and same(target.items, values)
    sending.wait()


def test_a_failure_in_filling_tied_leaves_loses_no_message(fake, connect):
    near, far = connect(max_buffered=1 << 17)
    values, into = noise(RING // 8), [zeros(RING // 8), zeros(RING // 8)]
    receiving = near.irecv_tree(into=into)
    fail_at("upload", 2)
    sending = far.isend_tree([values, values])
    with pytest.raises(ferrule.Error, match="out of device memory"):
        receiving.wait()
    assert all(same(leaf, values) for leaf in near.recv_tree())
    sending.wait()


def test_ctrl_c_in_the_last_copy_loses_no_message(fake, connect):
    def interrupt(_):
        if threading.current_thread() is threading.main_thread():
            fake_cupy.hooks.clear()
            raise KeyboardInterrupt

    near, far = connect(**LITTLE_CREDIT)
    values, target = noise(LARGE), zeros(LARGE)
    receiving, sending = near.irecv_into(target), far.isend(values)
    sending.wait()
    far.flush()
    fake_cupy.hooks.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        receiving.done()
    del receiving
    assert near.recv() == bytes(values)


def test_a_get_notifies_only_once_its_blocks_are_on_the_device(fake, connect):
    near, far = connect()
    with far.expose(noise(100)) as region:
        fail_at("upload", 1)
        with pytest.raises(ferrule.Error, match="out of device memory"):
            near.get_many(region.key, [0], 100, into=zeros(100), notify=b"early")
        near.get_many(region.key, [0], 100, into=zeros(100), notify=b"landed")
    assert far.recv() == b"landed"


def test_puts_that_interleave_share_the_ring(fake, connect):
    near, far = connect()
    values, exposed = noise((2, LARGE)), zeros(2 * LARGE)
    with far.expose(exposed, writable=True) as region:
        slow = resident(values[0])
        reached, gate = hold_up_at("download", 3)
        first = near.iput(region.key, slow)
        assert reached.wait(60)
        near.put(region.key, values[1], offset=LARGE)
        gate.set()
        first.wait()
    assert same(exposed.items, values.ravel()) and fake_cupy.pinned == [RING] * 3


def test_a_region_whose_device_fails_is_closed(fake, connect, caplog):
    near, far = connect()
    with far.expose(zeros(LARGE)) as region:
        fail_at("download", 3)
        with pytest.raises(ferrule.AccessDenied, match="closed"):
            near.get(region.key, bytearray(LARGE))
    assert "out of device memory" in caplog.text
    near.send(b"alive")
    assert far.recv() == b"alive"


def test_a_region_that_closes_behind_a_busy_stream_is_never_written(fake, connect):
    near, far = connect()
    exposed = zeros(LARGE)
    with fake.new_stream():
        gate = hold_up_stream()
        region = far.expose(exposed, writable=True)
    putting = near.iput(region.key, noise(LARGE))
    region.close()
    gate.set()
    with pytest.raises(ferrule.AccessDenied):
        putting.wait()
    assert not exposed.items.any() and not copies_in_flight()


def test_a_lost_peer_ends_a_staged_receive(fake, connect):
    near, far = connect()
    receiving = near.irecv_into(zeros(LARGE))
    reached, gate = hold_up_at("download", 4)
    sending = far.isend(resident(noise(LARGE)))
    assert reached.wait(60)
    fail_at("download", 1)  # so that the message cannot be finished first
    threading.Timer(0.02, gate.set).start()
    far.abort()
    with pytest.raises(ferrule.PeerLost):
        receiving.wait()
    assert sending.done() and not copies_in_flight()
