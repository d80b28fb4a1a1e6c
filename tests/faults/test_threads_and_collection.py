"""Many threads on one connection or on many, and garbage collection at any moment."""

import asyncio
import collections
import contextlib
import gc
import random
import sys

import pytest

import ferrule
from ferrule import aio
from tests.faults import kit
from tests.faults.kit import PATIENCE, SIZES, MiB, background, connect_to, payload

pytestmark = pytest.mark.on_rdma
THREADS = 8
SLOWDOWN = 6 if kit.GUEST else 1


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def results(calls):
    return [call.result(PATIENCE) for call in calls]


def test_threads_that_share_a_tag_get_each_message_once_and_whole(front, transport, lasting_peer):
    each = 60 // SLOWDOWN

    def send(thread):
        rng = random.Random(thread)
        for index in range(each):
            connection.send(payload(thread * each + index, rng.choice(SIZES[:-1])))

    def receive():
        return [kit.number_of(connection.recv()) for _ in range(each)]

    with connect_to(lasting_peer, front, transport, max_buffered=2 * MiB) as connection:
        lasting_peer.start(lambda my: kit.echo(my.connection))
        senders = [background(send, thread) for thread in range(THREADS)]
        received = results([background(receive) for _ in range(THREADS)])
        results(senders)
    lasting_peer.result()
    assert sorted(number for numbers in received for number in numbers) == [*range(THREADS * each)]
    for numbers in received:
        by_sender = collections.defaultdict(list)
        for number in numbers:
            by_sender[number // each].append(number)
        assert all(run == sorted(run) for run in by_sender.values())


def echo_tags(my, tags):
    def echo(tag):
        with contextlib.suppress(ferrule.Closed):
            while True:
                my.connection.send(my.connection.recv(tag=tag), tag=tag)

    results([background(echo, tag) for tag in range(tags)])


@pytest.mark.parametrize("spin", [0, 50e-6])
def test_no_thread_misses_its_wake_up(front, transport, spin, lasting_peer):
    """A thread other than the main one would sleep for a minute if it did."""

    def ping(tag):
        for number in range(150 // SLOWDOWN):
            connection.send(payload(number, 16), tag=tag)
            assert connection.recv(tag=tag) == payload(number, 16)

    with connect_to(lasting_peer, front, transport, spin=spin) as connection:
        lasting_peer.start(echo_tags, THREADS)
        for call in [background(ping, tag) for tag in range(THREADS)]:
            call.result(30)
    lasting_peer.result()


def test_threads_and_loops_each_with_connections_of_their_own(transport):
    def in_thread():
        for number in range(10):
            client, server = kit.pair(ferrule, transport)
            with client, server:
                kit.round_trip(client, server, SIZES[number])

    async def in_loop():
        async with await aio.listen(f"{transport}://{kit.LOOPBACK}") as listener:
            for size in SIZES:
                client, server = await asyncio.gather(
                    aio.connect(listener.address), listener.accept()
                )
                _, got = await asyncio.gather(client.send(payload(3, size)), server.recv())
                assert got == payload(3, size)
                await asyncio.gather(client.close(), server.close())

    threads = [background(in_thread) for _ in range(4)]
    results(threads + [background(asyncio.run, in_loop()) for _ in range(4)])


def test_other_loops_may_start_while_a_loop_reads_the_table_of_loops():
    async def wait_once():
        with pytest.raises(TimeoutError):
            await listener.inner.accept(timeout=0.001)

    def start_another():
        loops.append(asyncio.new_event_loop())
        background(loops[-1].run_until_complete, wait_once()).result(PATIENCE)

    def interleave(frame, _event, _argument):
        if not frame.f_code.co_filename.endswith("/weakref.py"):
            return None
        if len(loops) < 100:
            start_another()
        return interleave

    async def traced():
        sys.settrace(interleave)
        try:
            await wait_once()
        finally:
            sys.settrace(None)

    loops = []
    with kit.front_named("asyncio").listen(kit.LOOPBACK) as listener:
        asyncio.run(traced())
    assert loops
    for loop in loops:
        loop.close()


@pytest.mark.parametrize("verb", ["close", "abort"])
def test_ending_a_connection_wakes_every_thread_on_it(front, transport, verb):
    client, server = kit.pair(front, transport)
    ends = [background(end.recv, tag=tag) for tag in range(THREADS) for end in (client, server)]
    results([background(getattr(client, verb)) for _ in range(3)])
    theirs = ferrule.Closed if verb == "close" else ferrule.PeerLost
    assert [type(end.exception(PATIENCE)) for end in ends] == [ferrule.Closed, theirs] * THREADS


class Litter:
    """Only the collector can free it, and then it closes what it holds, as an owner would."""

    def __init__(self, *owned):
        self.owned, self.cycle = owned, self

    def __del__(self):
        for thing in self.owned:
            thing.close()


def test_collection_at_any_moment_closes_what_was_dropped(transport, peer):
    def churn(my):
        def litter(number):
            listener = ferrule.listen(f"{transport}://{kit.LOOPBACK}")
            dialing = background(ferrule.connect, listener.address)
            server, client = listener.accept(), dialing.result()
            region = client.expose(bytearray(8))
            client.send(payload(number, 100))
            client.irecv(tag=1)
            if number % 2:
                Litter(listener, region, client)
            else:
                cycle = [listener, region, client]
                cycle.append(cycle)
            return server

        def run():
            servers = [litter(number) for number in range(40 // SLOWDOWN)]
            gc.collect()
            return servers

        failures = []
        sys.unraisablehook = lambda failure: failures.append(repr(failure.exc_value))
        kit.start_bystander(my, "blocking", transport)
        gc.freeze()
        gc.set_threshold(3, 2, 2)
        endings = set()
        for servers in results([background(run) for _ in range(3)]):
            for number, server in enumerate(servers):
                endings.add(kit.number_of(server.recv(timeout=PATIENCE)) == number)
                gc.collect()
                endings.add(type(kit.error_of(server.recv, timeout=PATIENCE)))
        kit.finish_bystander(my)
        return endings, failures

    assert peer.call(churn) == ({True, ferrule.Closed}, [])


def test_finalizer_that_closes_things_inside_a_call_does_not_deadlock(transport, peer):
    """Letting go of a buffer can run its finalizer, on any thread and under a connection's lock."""

    def run(my):
        class Owner(bytearray):
            def __del__(self):
                for thing in self.owned:
                    thing.close()

        failures = []
        sys.unraisablehook = lambda failure: failures.append(repr(failure.exc_value))
        for waits in False, True:
            client, server = kit.pair(ferrule, transport, max_buffered=0)
            other, others_peer = kit.pair(ferrule, transport)
            buffer = Owner(8)
            buffer.owned = ferrule.listen(kit.LOOPBACK), client.expose(b"x"), other, client
            send = client.isend(buffer)
            del buffer
            receiving = background(server.recv)
            if waits:
                send.wait(timeout=PATIENCE)
            receiving.result(PATIENCE)
            failures += [
                error
                for end in (server, others_peer)
                if type(error := kit.error_of(end.recv, timeout=PATIENCE)) is not ferrule.Closed
            ]
        return failures

    peer.start(run)
    assert peer.result(20) == []
