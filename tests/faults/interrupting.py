"""The ways of interrupting a call, and two processes that use them on every send and receive."""

import asyncio
import contextlib
import random
import signal

import ferrule
from ferrule import aio
from tests.faults import kit
from tests.faults.kit import KiB, MiB, error_of, payload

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


def send_all(my, way, sizes):
    rng, buffers, sent, stopped = random.Random(1), Buffers(), [], []
    connection = my.twin = suit(my.connection, way)
    due = list(sizes)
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


def assert_nothing_is_lost(way, receiver, sender, transport, sizes, address=kit.LOOPBACK):
    options = {"max_buffered": 512 * KiB}
    listening = receiver.call(kit.listen_in, transport, options, address)
    receiver.start(kit.accept_in)
    sender.call(connect, listening, {**options, "transports": [transport]})
    receiver.result()
    receiver.call(kit.start_bystander, "blocking", transport, address)
    receiver.start(receive_all, way)
    sent, stopped = sender.call(send_all, way, sizes)
    received, stopped_receives = receiver.result()
    receiver.call(kit.finish_bystander)
    assert received == sorted(set(received))
    assert set(sent) <= set(received) <= set(sent if WAYS[way] else sent + stopped)
    assert stopped_receives > 0
