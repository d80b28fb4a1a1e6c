"""Busy tasks share their event loop, and the service thread its process, however many are busy."""

import asyncio
import sys
import threading
import time

import pytest

import ferrule.aio
from ferrule._runtime import forking
from tests.faults import kit
from tests.faults.kit import PATIENCE, connect_to

CROWD = 40


def test_many_busy_tasks_keep_the_loop_little_longer_than_one(transport, peer):
    def fill(my):
        for tag in range(CROWD):
            for _ in range(5000):
                my.connection.send(b"", tag=tag)
        my.connection.flush()

    async def messages_in_three_turns(connection, tasks):
        async def drain(tag):
            nonlocal taken
            while True:
                await connection.recv(tag=tag)
                taken += 1

        taken = 0
        draining = [asyncio.create_task(drain(tag)) for tag in range(tasks)]
        for _ in range(4):  # the first only starts them
            await asyncio.sleep(0)
        assert all(task.cancel() for task in draining)
        await asyncio.wait(draining)
        return taken

    def crowd_over_one():
        peer.call(fill)
        alone = front.call(messages_in_three_turns, connection.inner, 1)
        return front.call(messages_in_three_turns, connection.inner, CROWD) / max(alone, 1)

    front = kit.front_named("asyncio")
    connection = connect_to(peer, front, transport, max_buffered=1 << 30)
    kit.quickest(crowd_over_one, CROWD / 4, tries=5)
    connection.abort()


def test_no_connection_is_starved_by_one_whose_answers_come_at_once(transport, peer):
    def serve(my):
        async def echo(connection):
            while True:
                await connection.send(await connection.recv())

        async def main():
            async with asyncio.TaskGroup() as group:
                while True:
                    group.create_task(echo(await my.listener.inner.accept()))

        my.listener.call(main)

    def listen(my, transport):
        my.listener = kit.front_named("asyncio").listen(kit.LOOPBACK, transports=[transport])
        return str(my.listener.address)

    async def requests_on_each():
        async def call(index):
            while sum(made) < 500 * CROWD:
                await connections[index].send(b"x")
                await connections[index].recv(timeout=PATIENCE)
                made[index] += 1

        connections = [await ferrule.aio.connect(address) for _ in range(CROWD)]
        made = [0] * CROWD
        await asyncio.gather(*map(call, range(CROWD)))
        for connection in connections:
            connection.abort()
        return made

    address = peer.call(listen, transport)
    peer.start(serve)
    assert min(asyncio.run(requests_on_each())) > 100


@pytest.mark.on_rdma
def test_tasks_in_line_for_a_tag_move_up_as_those_ahead_leave(transport, lasting_peer):
    async def main(connection):
        timeouts = [0.01, None, 0.02, None, PATIENCE, None]
        tasks = [asyncio.create_task(connection.recv(timeout=each)) for each in timeouts]
        await asyncio.wait([tasks[0], tasks[2]])
        tasks[1].cancel()
        await asyncio.to_thread(
            lasting_peer.call, lambda my: [my.connection.send(b"%d" % n) for n in range(3)]
        )
        return await asyncio.gather(*tasks, return_exceptions=True)

    front = kit.front_named("asyncio")
    with connect_to(lasting_peer, front, transport) as connection:
        outcomes = front.call(main, connection.inner)
    assert [*map(type, outcomes[:3])] == [TimeoutError, asyncio.CancelledError, TimeoutError]
    assert outcomes[3:] == [b"0", b"1", b"2"]


def send_to_each_task(my):
    for tag in range(CROWD, 0, -1):
        my.connection.send(b"x", tag=tag)
    time.sleep(0.05)


def test_short_receives_beside_a_stalled_send_get_what_has_arrived(transport, peer):
    async def timeouts(connection):
        keeper = asyncio.create_task(connection.recv())  # which keeps the background thread away
        await asyncio.sleep(0.02)
        peer.call(send_to_each_task)
        peer.stop()
        connection.isend(bytes(12 * kit.MiB))
        receives = [connection.recv(tag=1 + tag, timeout=0.3) for tag in range(CROWD)]
        outcomes = asyncio.gather(*receives, return_exceptions=True)
        while not outcomes.done():
            time.sleep(0.05)
            await asyncio.sleep(0)
        assert keeper.cancel()
        return outcomes.result()

    front = kit.front_named("asyncio")
    connection = connect_to(peer, front, transport)
    assert front.call(timeouts, connection.inner) == [b"x"] * CROWD
    connection.abort()


def test_sleeping_tasks_whose_messages_came_together_wake_together(transport, lasting_peer):
    async def turns(connection):
        outcomes = asyncio.gather(*[connection.recv(tag=1 + tag) for tag in range(CROWD)])
        await asyncio.sleep(0.02)
        lasting_peer.call(send_to_each_task)
        count = 0
        while not outcomes.done():
            await asyncio.sleep(0)
            count += 1
        return count

    front = kit.front_named("asyncio")
    with connect_to(lasting_peer, front, transport) as connection:
        kit.quickest(lambda: front.call(turns, connection.inner), CROWD / 3)


def test_loop_leaves_the_next_messages_for_the_task_that_it_wakes(transport):
    async def attempt(client):
        receiving = asyncio.create_task(receive_one(client))
        await asyncio.sleep(0.02)
        for _ in range(3):
            server.inner.isend(bytes(1000))
        extra = await receiving
        assert [await client.recv(), await client.recv()] == [bytes(1000)] * 2
        return extra

    async def receive_one(client):
        await client.recv()
        return client.stats()["bytes_buffered"]

    front = kit.front_named("asyncio")
    client, server = kit.pair(front, transport)
    with client, server:
        kit.quickest(lambda: front.call(attempt, client.inner), 1)


def test_threads_that_poll_long_for_each_other_recover_from_a_spell_of_computing(peer):
    def run(my):
        def round_trip():
            start = time.monotonic()
            client.send(b"x")
            client.recv(timeout=PATIENCE)
            return time.monotonic() - start

        def after_computing():
            for _ in range(6):
                end = time.monotonic() + 0.003
                while time.monotonic() < end:
                    pass
                round_trip()
            return sorted(round_trip() for _ in range(21))[10]

        client, server = kit.pair(ferrule, "shm", spin=0.1)
        kit.background(kit.echo, server)
        for _ in range(5):
            kit.quickest(after_computing, 0.01)

    peer.call(run)


def test_fork_gets_its_turn_in_a_flood_beside_a_thread_that_computes(peer):
    def run(my):
        def compute():
            while not done.is_set():
                pass

        pairs = [kit.pair(ferrule, "tcp") for _ in range(150)]
        time.sleep(0.1)
        done = threading.Event()
        with forking.gate.turn:
            for client, _ in pairs:
                for _ in range(2000):
                    client.send(b"x")
            sys.setswitchinterval(0.1)
            threading.Thread(target=compute, daemon=True).start()
        try:
            for _ in range(3):
                time.sleep(0.2)
                assert forking.gate.before_fork()
                forking.gate.after_fork()
        finally:
            done.set()

    peer.call(run)
