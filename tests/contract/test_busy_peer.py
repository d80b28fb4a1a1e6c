"""A process whose Python is stuck in a C call still does its part."""

import contextlib
import os
import time

import pytest

from tests.contract.fronts import outcome, payload
from tests.contract.remote import PATIENCE


@pytest.fixture
def holding_the_gil(remote):
    """The other process reads from a pipe, without letting go of the GIL, until the block ends."""

    @contextlib.contextmanager
    def holding_the_gil():
        @remote.start
        def _():
            import ctypes

            libc = ctypes.PyDLL(None)
            libc.write(1, b"!", 1)
            libc.read(0, ctypes.create_string_buffer(1), 1)

        assert os.read(remote.process.stdout.fileno(), 1) == b"!"
        try:
            yield
        finally:
            os.write(remote.process.stdin.fileno(), b"!")
        remote.result()

    return holding_the_gil


@pytest.mark.parametrize("asked_for", [False, True])
def test_it_takes_and_confirms_messages(connection, remote, holding_the_gil, large, asked_for):
    sizes = [0, 100, 70_000, large, 300_000, 5]
    remote.call(
        lambda connection, state: state.update(
            receives=[connection.irecv() for _ in sizes if asked_for]
        )
    )
    with holding_the_gil():
        for size in sizes:
            connection.send(payload(size), timeout=PATIENCE / 3)
        connection.flush(timeout=PATIENCE / 3)
        connection.close()

    @remote.call
    def intact(connection, receives):
        got = [each.wait() for each in receives] or [connection.recv() for _ in sizes]
        return got == [payload(size) for size in sizes], outcome(connection.recv)

    assert intact == (True, "Closed")


def test_it_finishes_its_sends(connect, remote, holding_the_gil, large):
    connection, sizes = connect(max_buffered=0), [100, large, 70_000]
    remote.call(lambda connection: [connection.isend(payload(size)) for size in sizes] and None)
    with holding_the_gil():
        for size in sizes:
            assert connection.recv(timeout=PATIENCE / 3) == payload(size)


def test_it_serves_gets_and_puts(connection, remote, holding_the_gil, large):
    @remote.call
    def key(connection, state):
        state["region"] = connection.expose(bytearray(large), writable=True)
        return state["region"].key

    with holding_the_gil():
        for size in 8, 70_000, large:
            connection.put(key, payload(size, size), timeout=PATIENCE / 3)
            connection.get(key, into := bytearray(size), timeout=PATIENCE / 3)
            assert into == payload(size, size)
        assert outcome(connection.get, bytes(16), into, timeout=PATIENCE / 3) == "AccessDenied"


@pytest.mark.parametrize("receive", ["irecv_into", "irecv"])
def test_it_returns_credit(connect, remote, holding_the_gil, receive):
    connection, count, size = connect(max_buffered=100_000), 12, 40_000

    @remote.call
    def _(connection, state):
        start = getattr(connection, receive)
        state["receives"] = [
            start(bytearray(size)) if receive == "irecv_into" else start() for _ in range(count)
        ]

    with holding_the_gil():
        for _ in range(count + 1):
            connection.send(bytes(size), timeout=PATIENCE / 9)
        connection.flush(timeout=PATIENCE / 9)
    assert remote.call(lambda receives: len([each.wait() for each in receives])) == count


def test_it_answers_under_silence_timeout_until_it_is_stopped(
    route, connect, remote, holding_the_gil
):
    limit = 3 if route.transport == "rdma" else 0.5
    connection = connect(silence_timeout=limit)
    with holding_the_gil():
        assert outcome(connection.recv, timeout=2 * limit) == "TimeoutError"
    with remote.stopped():
        stopped_at = time.monotonic()
        with pytest.raises(ConnectionResetError, match="silence_timeout"):
            connection.recv(timeout=PATIENCE / 3)
        assert time.monotonic() - stopped_at > 0.9 * limit
