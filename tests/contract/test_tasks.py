"""What only `ferrule.aio` has: tasks that are cancelled, and a loop to share."""

import asyncio
import contextlib
import gc
import random

import pytest

from tests.contract.conftest import ROUTES, name_of
from tests.contract.fronts import payload


@pytest.fixture(params=[route for route in ROUTES if route.front != "blocking"], ids=name_of)
def route(request):
    return request.param


@pytest.mark.parametrize("size", [5, 300_000])
def test_task_cancelled_with_its_message_in_hand_loses_nothing(connection, remote, size):
    async def main(connection):
        buffer = bytearray(size)
        task = asyncio.create_task(connection.recv_into(buffer))
        for _ in range(3):
            await asyncio.sleep(0)
        # The loop is held up meanwhile, so the message lands but the task cannot resume.
        remote.call(lambda connection: connection.send(payload(size)) or connection.flush())
        assert buffer == payload(size)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        buffer.clear()
        assert await connection.recv() == payload(size)

    connection.run(main(connection.target))


def test_receives_cancelled_at_random_moments_lose_nothing(route, connection, remote):
    rng = random.Random(2)
    sizes = rng.choices([8, 2000, 100_000, 600_000], k=15 if route.transport == "rdma" else 200)
    remote.start(
        lambda connection: [connection.send(payload(size, n)) for n, size in enumerate(sizes)]
    )

    async def main(connection):
        got = []
        while len(got) < len(sizes):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rng.choice([0, 1e-4, 1e-3, 1e-2])):
                    got.append(await connection.recv())
        return got

    got = connection.run(main(connection.target))
    assert got == [payload(size, number) for number, size in enumerate(sizes)]
    remote.result()


def test_tasks_that_share_a_tag_get_messages_in_turn(connection, remote):
    async def main(connection):
        tasks = [asyncio.create_task(connection.recv()) for _ in range(20)]
        await asyncio.sleep(0)
        remote.start(lambda connection: [connection.send(b"%d" % n) for n in range(20)])
        return [int(message) for message in await asyncio.gather(*tasks)]

    assert connection.run(main(connection.target)) == list(range(20))
    remote.result()


def test_calls_that_never_have_to_wait_still_let_other_tasks_run(connection):
    async def main(connection):
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(100_000):
            await connection.send(b"")
            if other.done():
                return True

    assert connection.run(main(connection.target))


def test_waiting_task_that_nobody_refers_to_is_not_collected(connection, remote):
    async def receive(connection, got):
        got.set_result(await connection.recv())

    async def main(connection):
        got = asyncio.get_running_loop().create_future()
        asyncio.create_task(receive(connection, got))  # noqa: RUF006
        await asyncio.sleep(0.02)
        gc.collect()
        remote.call(lambda connection: connection.send(b"late"))
        return await asyncio.wait_for(got, 30)

    assert connection.run(main(connection.target)) == b"late"
