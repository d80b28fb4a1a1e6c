"""Tasks that wake together, and then come back to their connections or do not."""

import asyncio
import contextlib
import gc
import os
import time

import pytest

import ferrule.aio
from tests.faults import kit
from tests.faults.kit import PATIENCE

CROWD = 8


@pytest.fixture
def pairs(transport):
    """Each is a client for tasks, and its blocking server."""

    async def dial():
        return await ferrule.aio.connect(listener.address, transports=[transport])

    made = []
    with ferrule.listen(kit.LOOPBACK, transports=[transport]) as listener:
        for _ in range(CROWD):
            accepting = kit.background(listener.accept, timeout=PATIENCE)
            made.append((asyncio.run(dial()), accepting.result()))
    yield made
    for ends in made:
        for end in ends:
            end.abort()


async def wake_together(pairs, then):
    async def task(client, server):
        assert await client.recv() == b"wake"
        return await then(client, server)

    tasks = asyncio.gather(*(task(*ends) for ends in pairs))
    await asyncio.sleep(0.02)
    for _, server in pairs:
        server.send(b"wake")
    async with asyncio.timeout(PATIENCE):
        return await tasks


@pytest.mark.parametrize("timeout", [0, None])
def test_task_that_comes_back_finds_what_arrived_meanwhile(pairs, timeout):
    async def receive_more(client, server):
        for number in range(3):
            server.send(b"%d" % number)
        return [await client.recv(timeout=timeout) for _ in range(3)]

    assert asyncio.run(wake_together(pairs, receive_more)) == [[b"0", b"1", b"2"]] * CROWD


def test_outer_timeout_does_not_hide_what_arrived_before_the_call(pairs):
    async def receive_more(client, server):
        woken.append(client)
        if len(woken) == CROWD:
            return time.sleep(0.02)
        server.send(b"here")
        async with asyncio.timeout(0.01):
            return await client.recv()

    woken = []
    assert asyncio.run(wake_together(pairs, receive_more)).count(b"here") == CROWD - 1


@pytest.mark.on_rdma
def test_task_that_comes_back_sees_the_end(pairs):
    async def receive_more(client, server):
        server.abort()
        with pytest.raises(ferrule.PeerLost):
            await client.recv()

    asyncio.run(wake_together(pairs, receive_more))


@pytest.mark.on_rdma
def test_connection_is_served_while_its_task_holds_up_the_loop(pairs):
    async def block(client, server):
        server.send(bytes(kit.MiB), timeout=PATIENCE)
        server.flush(timeout=PATIENCE)
        return len(await client.recv(timeout=0))

    assert asyncio.run(wake_together(pairs, block)) == [kit.MiB] * CROWD


@pytest.mark.on_rdma
def test_connections_let_go_of_a_loop_that_has_ended_and_serve_the_next(pairs):
    async def leave(client, server):
        return True

    def epolls():
        gc.collect()
        names = []
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(f"/proc/self/fd/{fd}"))
        return names.count("anon_inode:[eventpoll]")

    before = epolls()
    for _ in range(5):
        assert all(asyncio.run(wake_together(pairs, leave)))
    kit.eventually(lambda: epolls() <= before, "a closed loop's descriptor stayed open")
