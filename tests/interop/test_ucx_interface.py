"""Interfaces of ours among themselves: handlers, push-back, asyncio and cleaning up."""

import asyncio
import ctypes
import gc
import os
import queue
import socket
import struct
import subprocess
import sys
import threading

import pytest

import ferrule
from ferrule.compat import ucx
from ferrule.compat.ucx import aio
from tests.interop.ucx_support import ACK, WAIT, HandPeer, Recorder, eventually, frame

LARGEST = bytes(65536)


@pytest.fixture
def one():
    with Recorder() as interface:
        yield interface


@pytest.fixture
def other():
    with Recorder() as interface:
        yield interface


def test_an_interface_connects_to_itself(one):
    with one.connect(*one.addresses) as endpoint:
        endpoint.send(1, b"me")
        endpoint.flush(timeout=WAIT)
        assert endpoint.peer_address == one.address
    assert one.next_message() == (1, b"me")


def test_two_endpoints_of_one_interface_pair_up(one):
    left, right = one.endpoint(), one.endpoint()
    for endpoint, peer, id in [(left, right, 1), (right, left, 2)]:
        endpoint.connect(one.device_address, peer.endpoint_address)
        endpoint.send(id, b"")
        endpoint.flush(timeout=WAIT)
        assert one.next_message() == (id, b"")


def test_ipv6_works_as_ipv4_does():
    with Recorder("[::1]:0") as one, Recorder("[::1]:0") as other:
        assert one.device_address[:2] == b"\1\x0a"
        one.connect(*other.addresses).send(1, b"six")
        assert other.next_message() == (1, b"six")


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0", "shm://127.0.0.1:0"])
def test_an_address_that_peers_could_not_use_is_refused(address):
    with pytest.raises(ValueError, match=r"cannot use|scheme"):
        ucx.Interface(address)


def test_the_loopback_address_of_another_host_is_logged(one, other, caplog):
    one.connect(other.device_address[:14], other.iface_address)
    assert "another host" not in caplog.text
    one.connect(other.device_address[:2] + bytes(16), other.iface_address)
    assert "another host's loopback" in caplog.text


def test_a_forked_child_cannot_use_or_end_its_parents_endpoint(one):
    script = f"""
import os, ferrule
from ferrule.compat import ucx
with ucx.Interface("127.0.0.1:0") as interface:
    endpoint = interface.connect(*{one.addresses!r})
    if os.fork() == 0:
        try:
            endpoint.send(1, b"child")
        except ferrule.Error:
            endpoint.close()
            raise SystemExit(7)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    endpoint.send(1, b"parent")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=WAIT)
    assert one.next_message() == (1, b"parent")


def test_a_handler_that_raises_is_logged_and_stops_nothing(one, other, caplog):
    other.on(0, lambda payload: 1 / 0)
    endpoint = one.connect(*other.addresses)
    endpoint.send(0, b"")
    endpoint.send(1, b"next")
    assert other.next_message() == (1, b"next")
    assert "ZeroDivisionError" in caplog.text


def test_a_handler_may_connect_send_flush_and_close(one, other):
    done = threading.Event()

    def reply(payload):
        endpoint = other.connect(*one.addresses)
        endpoint.send(1, payload.upper())
        endpoint.flush()
        other.close()
        done.set()

    other.on(0, reply)
    one.connect(*other.addresses).send(0, b"ping")
    assert one.next_message() == (1, b"PING")
    assert done.wait(WAIT)


def test_a_slow_handler_holds_the_sender_back_and_loses_nothing(one, other):
    release, sizes = threading.Event(), queue.Queue()
    other.on(0, lambda payload: (release.wait(WAIT), sizes.put(len(payload))))
    endpoint, sent = one.connect(*other.addresses), 0
    with pytest.raises(TimeoutError):
        while sent < 2000:
            endpoint.send(0, LARGEST, timeout=0.3)
            sent += 1
    with Recorder() as third:
        third.connect(*other.addresses).flush(timeout=WAIT)  # handshakes go on meanwhile
    release.set()
    endpoint.send(0, b"")
    assert list(iter(lambda: sizes.get(timeout=WAIT), 0)) == [len(LARGEST)] * sent


@pytest.mark.parametrize(("flood", "outcome"), [(6, "flushed"), (200, "outside the handler")])
def test_a_handlers_flush_never_hangs_behind_a_full_backlog(one, flood, outcome):
    one._hub.handlers.limit = 3 * len(LARGEST)
    outcomes = queue.Queue()

    def flush(payload):
        endpoint.send(1, b"")
        try:
            endpoint.flush()
            outcomes.put("flushed")
        except ferrule.Error as error:
            outcomes.put(str(error))

    with HandPeer() as peer:
        endpoint, sock = peer.answer(one)
        one.on(0, flush)
        sock.send(peer.request() + frame(0))
        sock.expect(ACK + frame(1) + frame(33, bytes(20)))
        sock.send(frame(2, LARGEST) * flood + frame(34, bytes(4)))
        assert outcome in outcomes.get(timeout=WAIT)
        assert [one.next_message()[0] for _ in range(flood)] == [2] * flood


def test_threads_that_share_an_endpoint_each_keep_their_order(one, other):
    endpoint = one.connect(*other.addresses)

    def send(id):
        for number in range(2000):
            endpoint.send(id, b"%d" % number)
        endpoint.flush(timeout=WAIT)

    threads = [threading.Thread(target=send, args=(id,)) for id in range(3)]
    for thread in threads:
        thread.start()
    messages = [other.next_message() for _ in range(6000)]
    for id, thread in enumerate(threads):
        thread.join(WAIT)
        assert [int(data) for sender, data in messages if sender == id] == list(range(2000))


def test_a_host_that_stops_answering_is_noticed():
    with Recorder(peer_timeout=0.5) as ours, HandPeer() as peer:
        endpoint, sock = peer.answer(ours)
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
        attach_filter = 26
        program = struct.pack("HP", 1, ctypes.addressof(drop_all))
        sock.sock.setsockopt(socket.SOL_SOCKET, attach_filter, program)
        endpoint.send(1, b"anyone?")
        with pytest.raises(ferrule.PeerLost, match="peer_timeout"):
            endpoint.flush(timeout=WAIT)


def test_what_was_sent_arrives_though_the_sender_just_exits(one):
    script = f"""
from ferrule.compat import ucx
interface = ucx.Interface("127.0.0.1:0")
endpoint = interface.connect(*{one.addresses!r})
for number in range(100):
    endpoint.send(1, bytes([number]))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=WAIT)
    assert [one.next_message()[1][0] for _ in range(100)] == list(range(100))


def test_closed_and_dropped_interfaces_leave_no_descriptor_or_thread(one):
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    one.connect(*one.addresses).flush(timeout=WAIT)
    gc.collect()
    descriptors, threads = held()
    for number in range(20):
        other = Recorder()
        other.connect(*one.addresses).send(1, b"")
        assert one.next_message() == (1, b"")
        if number % 2:
            other.close()
        del other
    eventually(lambda: held()[0] <= descriptors and held()[1] <= threads)


def test_asyncio_handlers_run_on_the_loop_and_may_await():
    async def main():
        replies = asyncio.Queue()
        async with aio.Interface("127.0.0.1:0") as one, await aio.Interface("127.0.0.1:0") as other:
            there, back = await asyncio.gather(
                one.connect(other.device_address, other.iface_address),
                other.connect(one.device_address, one.iface_address),
            )

            async def echo(payload):
                await back.send(1, payload)
                await back.flush()

            other.on(0, echo)
            one.on(1, replies.put_nowait)
            await asyncio.gather(*(there.send(0, b"%d" % number) for number in range(300)))
            return [int(await replies.get()) for _ in range(300)]

    assert asyncio.run(asyncio.wait_for(main(), WAIT)) == list(range(300))


def test_asyncio_endpoints_pair_up():
    async def main():
        arrived = asyncio.Queue()
        async with aio.Interface("127.0.0.1:0") as one, aio.Interface("127.0.0.1:0") as other:
            other.on(0, arrived.put_nowait)
            left, right = await one.endpoint(), await other.endpoint()
            await right.connect(one.device_address, left.endpoint_address)
            async with left:
                await left.connect(other.device_address, right.endpoint_address)
                await left.keepalive()
                await left.send(0, b"paired")
            return await arrived.get()

    assert asyncio.run(asyncio.wait_for(main(), WAIT)) == b"paired"
