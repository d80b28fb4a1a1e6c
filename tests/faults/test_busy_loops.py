"""Busy tasks share their event loop, however many they are. These count turns and calls."""

import asyncio

import pytest

import ferrule.aio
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
    """Only the first of them drives the connection."""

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
