"""Timeouts, cancellation and Ctrl-C at random moments, at every message size."""

import _thread
import asyncio
import contextlib
import gc
import itertools
import logging
import os
import random
import signal
import socket
import sys
import threading
import time
import warnings

import pytest

import ferrule
from ferrule import aio
from ferrule._runtime.reactor import get_reactor
from tests.faults import by_hand as raw
from tests.faults import kit
from tests.faults.interrupting import (
    WAYS,
    Buffers,
    assert_nothing_is_lost,
    by_ctrl_c,
    by_task_cancel,
    suit,
)
from tests.faults.kit import PATIENCE, SIZES, KiB, MiB, background, connect_to, error_of, payload


@pytest.mark.parametrize("way", WAYS)
def test_no_message_is_lost_repeated_torn_or_reordered(transport, way, lasting_peer, peer):
    assert_nothing_is_lost(way, peer, lasting_peer, transport, SIZES * 6)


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


def test_ctrl_c_in_accept_loses_no_client(transport, peer, lasting_peer):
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


def test_cancelled_accept_hands_its_client_to_one_that_is_waiting(transport):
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


@pytest.mark.unsanitized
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
            assert type(receiving.exception(PATIENCE)) is ferrule.Withdrawn
            peer.call(lambda my: my.connection.send(b"next"))
            assert connection.recv(timeout=PATIENCE) == b"next"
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


@pytest.mark.parametrize("ending", [raw.frame(99, length=60_000) + bytes(50_000), b""], ids=len)
def test_ctrl_c_that_comes_with_a_failure_does_not_split_it(peer, ending):
    def wait_through_both(my):
        def strike():
            time.sleep(0.22)
            _thread.interrupt_main()  # unlike a signal, it stays pending until the sleep ends
            liar.write(ending)
            liar.sock.shutdown(socket.SHUT_WR)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        logging.getLogger("ferrule").setLevel(logging.DEBUG)
        with (
            ferrule.listen(kit.LOOPBACK) as listener,
            raw.RawClient(listener.address, "tcp") as liar,
        ):
            connection = listener.accept(timeout=PATIENCE)
            other, striking = connection.irecv(tag=1), background(strike)
            with contextlib.suppress(KeyboardInterrupt):
                error_of(connection.recv)
                time.sleep(PATIENCE)
            striking.exception(PATIENCE)
            return {type(error_of(call, timeout=5)) for call in (other.wait, connection.recv)}

    assert peer.call(wait_through_both) == {ferrule.ProtocolError if ending else ferrule.PeerLost}


@pytest.mark.parametrize("then", ["send", "abort"])
def test_what_a_withdrawn_buffer_holds_next_is_not_left_with_the_receiver(peer, then):
    def post(my):
        my.buffer = bytearray(MiB)
        my.receive = my.connection.irecv_into(my.buffer)

    connection, buffer = connect_to(peer, ferrule, "shm"), bytearray(MiB)
    peer.call(post)
    peer.stop()
    assert type(error_of(connection.send, buffer, timeout=0.05)) is TimeoutError
    buffer[:] = b"x" * MiB
    connection.abort() if then == "abort" else connection.send(b"ok")
    peer.resume()
    peer.call(lambda my: error_of(my.receive.wait, timeout=PATIENCE))
    assert peer.call(lambda my: bytes(my.buffer).strip(b"\0")) == (
        b"" if then == "abort" else b"ok"
    )


def test_ctrl_c_as_the_service_thread_starts_leaves_nothing_running(peer):
    def interrupt_the_first_call(my):
        def start_then_interrupt(thread):
            threading.Thread.start = start
            start(thread)
            raise KeyboardInterrupt

        before = kit.descriptors(), threading.active_count()
        start, threading.Thread.start = threading.Thread.start, start_then_interrupt
        with contextlib.suppress(KeyboardInterrupt):
            ferrule.listen(kit.LOOPBACK)
        kit.eventually(lambda: (kit.descriptors(), threading.active_count()) == before)
        kit.round_trip(*kit.pair(ferrule, "tcp"))
        return threading.Thread.start is start

    assert peer.call(interrupt_the_first_call)


def test_connect_that_is_given_up_before_the_service_thread_sees_it_never_dials(peer):
    def give_up(my, address):
        busy = threading.Event()
        get_reactor().call_soon(busy.wait)
        with warnings.catch_warnings(record=True, action="always") as warned:
            my.error = error_of(ferrule.connect, address, timeout=0)
            busy.set()
            ferrule.listen(kit.LOOPBACK).close()  # which is queued after the cancellation
        return type(my.error), [str(warning.message) for warning in warned]

    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        assert peer.call(give_up, listening.getsockname()) == (TimeoutError, [])
        with pytest.raises(BlockingIOError):
            listening.accept()


def test_ctrl_c_at_any_step_of_starting_to_connect_leaves_no_client_behind(peer):
    def interrupt_step(my, address, step):
        """Returns whether starting had that many steps. The traceback is kept, as in a notebook."""
        events, started = itertools.count(), []

        def strike(frame, event, _):
            if event == "return" and frame.f_code.co_name == "start_connect":
                sys.setprofile(None)
                started.append(True)
            elif event in ("call", "c_return") and next(events) == step:
                raise KeyboardInterrupt

        try:
            sys.setprofile(strike)
            error_of(ferrule.connect, address, transports=["tcp"], timeout=0)
        except KeyboardInterrupt as error:
            my.kept.append(error)
        return not started

    def prepare(my):
        ferrule.listen(kit.LOOPBACK).close()  # starts the service thread
        gc.disable()
        my.kept = []

    peer.call(prepare)
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listening:
        steps = next(
            n for n in range(256) if not peer.call(interrupt_step, listening.getsockname(), n)
        )
        listening.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            for _ in range(256):
                with listening.accept()[0] as caller:
                    caller.settimeout(10)
                    while caller.recv(4096):
                        pass
    assert steps > 10
