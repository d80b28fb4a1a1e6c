"""The runner of message handlers, on a thread and on an event loop."""

import asyncio
import queue
import threading

import pytest

from ferrule._runtime.handlers import Handlers
from ferrule._runtime.reactor import get_reactor

WAIT = 30


@pytest.fixture
def handlers():
    runner = Handlers(get_reactor(), limit=10_000)
    yield runner
    runner.close()


def ended(operation):
    event = threading.Event()
    operation.add_callback(event.set)
    return event


def test_handlers_run_in_order_and_one_that_raises_stops_nothing(handlers, caplog):
    seen = queue.Queue()

    def leave(payload):
        raise SystemExit

    handlers.on(0, seen.put)
    handlers.on(1, lambda payload: 1 / 0)
    handlers.on(2, leave)
    for number in range(100):
        handlers.deliver(number % 4, bytes([number]), "the peer")
    handlers.deliver(0, b"end", "the peer")
    assert list(iter(lambda: seen.get(timeout=WAIT), b"end")) == [
        bytes([number]) for number in range(0, 100, 4)
    ]
    assert caplog.text.count("the peer: the handler for id 1 raised") == 25
    assert caplog.text.count("id 3 has no handler") == 25


def test_a_full_backlog_says_so_and_then_reports_room(handlers):
    release, room = threading.Event(), threading.Event()
    handlers.on_room = room.set
    handlers.on(0, lambda payload: release.wait(WAIT))
    for _ in range(100):
        handlers.deliver(0, b"", "the peer")
    assert handlers.full
    assert not room.is_set()
    release.set()
    assert room.wait(WAIT)
    assert not handlers.full


def test_close_waits_for_the_running_handler_and_starts_no_other(handlers):
    started, release = queue.Queue(), threading.Event()
    handlers.on(0, lambda payload: (started.put(payload), release.wait(WAIT)))
    handlers.deliver(0, b"first", "the peer")
    handlers.deliver(0, b"second", "the peer")
    assert started.get(timeout=WAIT) == b"first"
    stopped = ended(handlers.close())
    handlers.deliver(0, b"third", "the peer")
    assert not stopped.is_set()
    release.set()
    assert stopped.wait(WAIT)
    assert started.empty()


def test_a_handler_knows_that_it_is_one(handlers):
    seen = queue.Queue()
    handlers.on(0, lambda payload: seen.put(handlers.called_from_handler))
    handlers.deliver(0, b"", "the peer")
    assert seen.get(timeout=WAIT)
    assert not handlers.called_from_handler


def test_bad_ids_and_handlers_are_refused(handlers):
    for id in (-1, 32):
        with pytest.raises(ValueError, match="from 0 to 31"):
            handlers.on(id, print)
    for id, handler in [("1", print), (True, print), (1, "print"), (1, asyncio.sleep)]:
        with pytest.raises(TypeError):
            handlers.on(id, handler)


def test_async_handlers_are_awaited_in_order_on_the_loop(caplog):
    async def main():
        handlers = Handlers(get_reactor(), asyncio.get_running_loop())
        seen = asyncio.Queue()

        async def slow(payload):
            await asyncio.sleep(0.001)
            seen.put_nowait(payload)

        async def cancelled(payload):
            raise asyncio.CancelledError

        handlers.on(0, slow)
        handlers.on(1, seen.put_nowait)
        handlers.on(2, cancelled)
        for number in range(30):
            get_reactor().call_soon(handlers.deliver, number % 3, bytes([number]), "the peer")
        async with asyncio.timeout(WAIT):
            return [(await seen.get())[0] for _ in range(20)]

    assert asyncio.run(main()) == [number for number in range(30) if number % 3 != 2]
    assert "the handler for id 2 raised" in caplog.text
