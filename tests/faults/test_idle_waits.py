"""Waiting costs no processor time, however many wait, and whoever leaves first."""

import asyncio
import random
import signal
import socket
import threading
import time

import pytest

import ferrule
from tests.faults import kit
from tests.faults.kit import PATIENCE, background, connect_to, error_of
from tests.faults.stalled import stall_every_kind_of_call

pytestmark = pytest.mark.on_rdma
CROWD = 32


def assert_idle(calls):
    """Spinning takes all the time that it is given. The bystander takes a little."""

    def share_of_a_core():
        used, start = time.process_time(), time.monotonic()
        time.sleep(0.2)
        return (time.process_time() - used) / (time.monotonic() - start)

    kit.quickest(share_of_a_core, 0.15, tries=50)
    assert not any(call.done() for call in calls)


def test_every_kind_of_call_sleeps_beside_the_others(front, transport, peer):
    connection = connect_to(peer, front, transport)
    calls = [*stall_every_kind_of_call(connection, peer).values()]
    for count in 2, 20:
        operations = [connection.irecv(tag=9) for _ in range(count)]
        given = [getattr(operation, "inner", operation) for operation in operations]
        calls.append(background(front.wait, given))
    assert_idle(calls)
    calls.append(background(connection.close, timeout=None))
    assert_idle(calls)
    connection.abort()


def test_threads_sleep_while_connections_open(front, transport):
    with (
        front.listen(kit.LOOPBACK, transports=[transport]) as listener,
        socket.create_server((listener.address.host, 0)) as silent,
    ):
        calls = [background(listener.accept) for _ in range(3)]
        calls += [
            background(front.connect, silent.getsockname(), transports=[transport])
            for _ in range(3)
        ]
        assert_idle(calls)


def test_message_does_not_wake_the_threads_that_wait_for_others(transport, lasting_peer):
    def wait_on(tag):
        crowd.append(threading.get_native_id())
        return error_of(connection.recv, tag=tag)

    def woken():
        return sum(kit.status("voluntary_ctxt_switches", f"self/task/{id}") for id in crowd)

    crowd, messages = [], 10
    with connect_to(lasting_peer, ferrule, transport, spin=0) as connection:
        calls = [background(wait_on, 1 + tag) for tag in range(CROWD)]
        kit.eventually(lambda: len(crowd) == CROWD)
        assert_idle(calls)
        before = woken()
        for _ in range(messages):
            lasting_peer.call(lambda my: my.connection.send(b"x"))
            assert connection.recv(timeout=PATIENCE) == b"x"
            time.sleep(0.02)
        assert woken() - before < messages * CROWD / 2


def test_threads_are_served_whichever_leaves_first(transport, lasting_peer):
    """A thread that nobody watched the link for would sleep for a minute."""
    rng = random.Random(0)
    with connect_to(lasting_peer, ferrule, transport, spin=0) as connection:
        calls = {}
        for tag in range(12):
            if tag % 3 == 0:
                calls[tag] = background(error_of, connection.recv, tag=tag, timeout=0.2)
            elif tag % 3 == 1:
                calls[tag] = background(connection.recv, tag=tag)
            else:
                calls[tag] = background(ferrule.wait, [connection.irecv(tag=tag)])
            time.sleep(0.005)
        for tag in range(0, 12, 3):
            assert type(calls.pop(tag).result(PATIENCE)) is TimeoutError
        for tag in [1, *rng.sample(list(calls)[1:], len(calls) - 1)]:
            time.sleep(0.005)
            lasting_peer.call(lambda my, tag: my.connection.send(b"x", tag=tag), tag)
            assert calls[tag].result(20)


def test_signal_handler_may_wait_for_a_thread_on_the_same_connection(transport, peer):
    def run(my):
        def handle(*_):
            server.send(b"for the thread", tag=1)
            server.send(other.result(20))

        def join_later():
            time.sleep(0.01)
            threading.Timer(0.01, signal.pthread_kill, [main, signal.SIGUSR1]).start()
            return client.recv(tag=1)

        client, server = kit.pair(ferrule, transport)
        main = threading.get_ident()
        signal.signal(signal.SIGUSR1, handle)
        other = background(join_later)
        return client.recv()

    assert peer.call(run) == b"for the thread"


def test_thread_held_up_on_one_connection_holds_up_no_other(transport):
    class Slow(bytearray):
        def __del__(self):
            held_up.set()
            may_go.wait(PATIENCE)

    held_up, may_go = threading.Event(), threading.Event()
    busy, its_peer = kit.pair(ferrule, transport, max_buffered=0)
    client, server = kit.pair(ferrule, transport)
    with busy, its_peer, client, server:
        on_both = background(ferrule.wait, [busy.isend(Slow(8)), client.irecv(tag=1)])
        time.sleep(0.05)
        on_one = background(client.recv)
        time.sleep(0.05)
        background(its_peer.recv)
        try:
            assert held_up.wait(PATIENCE)
            server.send(b"x")
            assert on_one.result(20) == b"x"
        finally:
            may_go.set()
        on_both.result(PATIENCE)


def test_traffic_for_others_does_not_keep_tasks_polling(transport, peer):
    async def count_runnable(connection):
        buffer = bytearray(size)
        receives = [connection.irecv_into(buffer) for _ in range(1000)]
        await receives[0].wait(timeout=PATIENCE)
        idle = [asyncio.create_task(connection.recv(tag=1 + tag)) for tag in range(8)]
        for _ in range(4):
            await asyncio.sleep(0)
        runnable = sum(task._fut_waiter is None for task in idle)
        assert all(task.cancel() for task in idle)
        return runnable

    def flood(my):
        data = bytes(size)
        while True:
            my.connection.send(data)

    size, front = (2 if kit.GUEST else 64) * kit.MiB, kit.front_named("asyncio")
    connection = connect_to(peer, front, transport)
    peer.start(flood)
    assert front.call(count_runnable, connection.inner) <= 1
    connection.abort()
