"""Timeouts, cancellation and Ctrl-C at random moments, at every message size."""

import asyncio
import contextlib
import os
import random
import signal
import time

import pytest

import ferrule
from ferrule import aio
from tests.faults import kit
from tests.faults.kit import PATIENCE, SIZES, KiB, MiB, background, connect_to, error_of, payload

END = b"end"


class Buffers:
    """Overwrites each buffer that is given back, and later checks that nothing else did."""

    def __init__(self):
        self._given_back = []

    def give_back(self, buffer):
        buffer[:] = b"\xee" * len(buffer)
        self._given_back.append(buffer)
        if len(self._given_back) > 4:
            self._check(self._given_back.pop(0))

    def check(self):
        for buffer in self._given_back:
            self._check(buffer)

    def _check(self, buffer):
        assert buffer == b"\xee" * len(buffer), "a buffer was written after it was given back"
        buffer.clear()  # raises if ferrule still holds it


def moment(rng):
    return rng.choice([0, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.1]) * rng.uniform(0.1, 3)


def by_timeout(rng, call, *args):
    """Each way of interrupting returns the call's result in a list, or an empty list."""
    try:
        return [call(*args, timeout=moment(rng))]
    except TimeoutError:
        return []


def by_operation_cancel(rng, call, *args):
    name = {"send_parts": "send", "recv_parts": "recv"}.get(call.__name__, call.__name__)
    args = [args[0][0].obj] if call.__name__ == "send_parts" else args
    operation = getattr(call.__self__, f"i{name}")(*args)
    error_of(operation.wait, timeout=moment(rng))
    return [] if operation.cancel() else [operation.wait(timeout=0)]


def by_ctrl_c(rng, call, *args):
    """A timer stands in for the key, since it can strike within microseconds."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    result = []
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, moment(rng) + 2e-6)
            # With `*args`, Python would look for signals as the call returns, and drop its value.
            result = [call(args[0]) if args else call()]
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
    return result


def by_task_cancel(rng, call, *args):
    async def run():
        task = asyncio.ensure_future(call(*args))
        asyncio.get_running_loop().call_later(moment(rng), task.cancel)
        await asyncio.wait([task])
        return [] if task.cancelled() else [task.result()]

    return asyncio.get_event_loop().run_until_complete(run())


def by_async_timeout(rng, call, *args):
    with contextlib.suppress(TimeoutError):
        return [asyncio.get_event_loop().run_until_complete(call(*args, timeout=moment(rng)))]
    return []


# Whether a send that was interrupted is sure not to arrive.
WAYS = {
    by_timeout: True,
    by_operation_cancel: True,
    by_ctrl_c: False,
    by_task_cancel: False,
    by_async_timeout: True,
}


def suit(connection, way):
    if way not in (by_task_cancel, by_async_timeout):
        return connection
    asyncio.set_event_loop(asyncio.new_event_loop())
    twin = aio.Connection(connection._channel)
    twin.original = connection
    return twin


def send_all(my, way):
    rng, buffers, sent, stopped = random.Random(1), Buffers(), [], []
    connection = my.twin = suit(my.connection, way)
    due = list(SIZES) * 6
    rng.shuffle(due)
    while due or len(stopped) < 10:
        number = len(sent) + len(stopped)
        buffer = bytearray(payload(number, due[-1] if due else MiB))
        if rng.random() < 0.6:
            done = way(rng, connection.send, buffer)
        else:
            with memoryview(buffer) as view, view[:5] as head, view[5:] as rest:
                done = way(rng, connection.send_parts, [head, rest])
        (sent if done else stopped).append(number)
        buffers.give_back(buffer)
        if done and due:
            due.pop()
    my.connection.send(END)
    my.connection.flush()
    buffers.check()
    return sent, stopped


def receive_all(my, way):
    rng, buffers, numbers, stopped = random.Random(2), Buffers(), [], 0
    connection = my.twin = suit(my.connection, way)
    size = 0
    while True:
        if rng.random() < 0.7:
            buffer, got = bytearray(size), []
            try:
                got = [buffer[:size] for size in way(rng, connection.recv_into, buffer)]
            except ferrule.BufferTooSmall as error:
                size = error.size
                stopped -= 1
            buffers.give_back(buffer)
        else:
            got = way(rng, rng.choice([connection.recv, connection.recv_parts]))
            got = [b"".join(each) if isinstance(each, list) else each for each in got]
        if got == [END]:
            buffers.check()
            return numbers, stopped
        numbers += map(kit.number_of, got)
        stopped += not got
        size = 4 * KiB if got else size


def connect(my, address, options):
    my.connection = ferrule.connect(address, **options)


@pytest.mark.parametrize("way", WAYS)
def test_no_message_is_lost_repeated_torn_or_reordered(transport, way, lasting_peer, peer):
    options = {"max_buffered": 512 * KiB}
    address = peer.call(kit.listen_in, transport, options)
    peer.start(kit.accept_in)
    lasting_peer.call(connect, address, options)
    peer.result()
    peer.call(kit.start_bystander, "blocking", transport)
    peer.start(receive_all, way)
    sent, stopped = lasting_peer.call(send_all, way)
    received, stopped_receives = peer.result()
    peer.call(kit.finish_bystander)
    assert received == sorted(set(received))
    assert set(sent) <= set(received) <= set(sent if WAYS[way] else sent + stopped)
    assert stopped_receives > 0


def test_buffer_of_a_get_or_put_is_let_go_at_ctrl_c(transport, peer):
    def interrupt_many(my):
        client, server = kit.pair(ferrule, transport)
        rng, buffers, stopped = random.Random(3), Buffers(), 0
        region = server.expose(bytearray(4 * MiB), writable=True)
        for call in [client.get, client.put] * 50:
            buffer = bytearray(rng.choice([KiB, MiB, 4 * MiB]))
            stopped += not by_ctrl_c(rng, lambda: call(region.key, buffer))  # noqa: B023
            buffers.give_back(buffer)
        client.get(region.key, bytearray(8), timeout=PATIENCE)
        buffers.check()
        return stopped

    assert peer.call(interrupt_many) > 0


def test_ctrl_c_in_accept_loses_no_caller(transport, peer, lasting_peer):
    count = 300

    def call_many(my, address):
        for number in range(count):
            with ferrule.connect(address, private_data=str(number).encode()) as connection:
                if error_of(connection.recv, timeout=10):
                    return number

    def accept_many(my):
        rng, stopped = random.Random(4), 0
        for _ in range(count):
            while not (got := by_ctrl_c(rng, my.listener.accept)):
                stopped += 1
            got[0].send(b"served")
        return stopped

    address = peer.call(kit.listen_in, transport)
    peer.start(accept_many)
    assert lasting_peer.call(call_many, address) is None
    assert peer.result() > 0


def test_cancelled_accept_hands_its_caller_to_one_that_is_waiting(transport):
    async def run():
        async with await aio.listen(f"{transport}://{kit.LOOPBACK}") as listener:
            first, second = (asyncio.ensure_future(listener.accept()) for _ in range(2))
            await asyncio.sleep(0.05)
            client = ferrule.connect(listener.address)  # the loop is held up, so `first` waits on
            time.sleep(0.05)
            first.cancel()
            async with await asyncio.wait_for(second, 10) as server:
                client.send(b"hello")
                assert await server.recv(timeout=PATIENCE) == b"hello"

    asyncio.run(run())


WAITS = {
    "recv": lambda my: my.connection.recv(),
    "send": lambda my: my.connection.send(bytes(2 * MiB)),
    "wait": lambda my: ferrule.wait([my.connection.irecv()]),
    "accept": lambda my: my.listener.accept(),
    "connect": lambda my: ferrule.connect(my.listener.address),
    "asyncio": lambda my: asyncio.run(suit(my.connection, by_task_cancel).recv()),
}


def test_ctrl_c_acts_within_100_ms(transport, peer):
    def until_ctrl_c(my, wait):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            my.connection.send(b"about to wait", tag=9)
            wait(my)
        except KeyboardInterrupt:
            return time.monotonic()

    def attempt(wait):
        with connect_to(peer, ferrule, transport, max_buffered=MiB) as connection:
            peer.start(until_ctrl_c, wait)
            connection.recv(tag=9, timeout=PATIENCE)
            time.sleep(0.05)
            pressed = time.monotonic()
            os.kill(peer.pid, signal.SIGINT)
            return peer.result() - pressed

    for wait in WAITS.values():
        kit.quickest(lambda: attempt(wait), 0.1)  # noqa: B023


def test_ctrl_c_acts_within_100_ms_in_the_middle_of_a_long_transfer(transport, peer):
    def send_until_ctrl_c(my):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            my.connection.send(bytes(2048 * MiB))
        return time.monotonic()

    def attempt():
        with connect_to(peer, ferrule, transport) as connection:
            peer.start(send_until_ctrl_c)
            connection.probe(timeout=PATIENCE)
            receiving = background(connection.recv)
            time.sleep(0.02)
            pressed = time.monotonic()
            os.kill(peer.pid, signal.SIGINT)
            seconds = peer.result() - pressed
            peer.call(lambda my: my.connection.send(b"next"))
            assert receiving.result(PATIENCE) == b"next"
        return seconds

    kit.quickest(attempt, 0.1)


def test_receive_cancelled_while_the_sender_is_stopped_is_never_written_again(transport, peer):
    connection, rng, size = connect_to(peer, ferrule, transport), random.Random(5), 16 * MiB
    peer.call(lambda my: setattr(my, "message", payload(1, size)))
    for _ in range(8):
        buffer, buffers = bytearray(size), Buffers()
        receive = connection.irecv_into(buffer)
        peer.start(lambda my: my.connection.send(my.message))
        error_of(receive.wait, timeout=rng.uniform(0.001, 0.006))
        peer.stop()
        cancelled = receive.cancel()
        buffers.give_back(buffer)
        peer.resume()
        if cancelled:
            assert kit.number_of(connection.recv(timeout=PATIENCE)) == 1
        peer.result()
        buffers.check()
