"""Many threads share a few connections, and every byte is checked.

    python tools/thread_soak.py --seconds 60

It is meant for free-threaded Python and for ThreadSanitizer. Both ends are in this process.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ferrule
import ferrule.aio

NOISE = random.Random(0).randbytes(4 << 20)
PATIENCE = 120
TIMEOUTS = (PATIENCE, PATIENCE, 0, 1e-4, 1e-3)
BLOCK = 256 << 10


def message(tag, number):
    rng = random.Random(tag << 32 | number)
    start = rng.randrange(1 << 20)
    return NOISE[start : start + 1 + int(2 ** rng.uniform(0, rng.choice([8, 17, 21])))]


def send_one(connection, rng, data, tag):
    """Returns whether it went."""
    timeout, way = rng.choice(TIMEOUTS), rng.randrange(4)
    try:
        if way == 0:
            connection.send(data, tag=tag, timeout=timeout)
        elif way == 1:
            connection.send_parts([data[:5], data[5:]], tag=tag, timeout=timeout)
        elif way == 2:
            connection.send_many([data], tag=tag, timeout=timeout)
        else:
            operation = connection.isend(data, tag=tag)
            with contextlib.suppress(TimeoutError):
                ferrule.wait([operation], timeout=timeout)
            return not operation.cancel() and operation.wait() is None
    except TimeoutError:
        return False
    return True


def send(connection, tag, deadline):
    rng, number = random.Random(tag), 0
    while time.monotonic() < deadline:
        number += send_one(connection, rng, message(tag, number), tag)
    connection.send(b"", tag=tag, timeout=PATIENCE)
    return number


def receive_one(connection, rng, buffer, tag):
    timeout, way = rng.choice(TIMEOUTS), rng.randrange(4)
    if way == 0:
        return connection.recv(tag=tag, timeout=timeout)
    if way == 1:
        return b"".join(connection.recv_parts(tag=tag, timeout=timeout))
    if way == 2:
        return buffer[: connection.recv_into(buffer, tag=tag, timeout=timeout)]
    return connection.irecv(tag=tag).wait(timeout=timeout)  # a timeout drops the operation


def receive(connection, tag):
    rng, buffer, number = random.Random(-tag), bytearray(len(NOISE)), 0
    while True:
        with contextlib.suppress(TimeoutError):
            if not (data := receive_one(connection, rng, buffer, tag)):
                return number
            assert data == message(tag, number), f"message {number} of tag {tag} is wrong"
            number += 1


async def receive_in_task(connection, tag):
    rng, number = random.Random(-tag), 0
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(rng.choice(TIMEOUTS)):
                data = await connection.recv(tag=tag)
            if not data:
                return number
            assert data == message(tag, number), f"message {number} of tag {tag} is wrong"
            number += 1


def access(connection, owner, seed, deadline):
    rng, memory = random.Random(seed), bytearray(4 * BLOCK)
    for count in itertools.count():
        if time.monotonic() > deadline:
            return count
        start, size = rng.randrange(1 << 20), rng.choice([8, 5000, BLOCK])
        data, into = NOISE[start : start + 4 * size], bytearray(4 * size)
        offsets = rng.sample(range(0, 4 * BLOCK, BLOCK), 4)
        with owner.expose(memory, writable=True) as region:
            connection.iget(region.key, into).cancel()
            connection.put_many(region.key, offsets, size, data=data, timeout=PATIENCE)
            connection.get_many(region.key, offsets, size, into=into, timeout=PATIENCE)
        assert into == data, "blocks came back wrong"


def churn(transport, deadline):
    for count in itertools.count():
        if time.monotonic() > deadline:
            return count
        client, server = open_pair(transport, ferrule.connect)
        client.send(b"x")
        client.abort() if count % 2 else client.close(timeout=PATIENCE)
        assert server.recv(timeout=PATIENCE) == b"x"


def open_pair(transport, connect, **options):
    address = f"{transport}://127.0.0.1:0"
    with ferrule.listen(address, **options) as listener, ThreadPoolExecutor(1) as pool:
        accepting = pool.submit(listener.accept, timeout=PATIENCE)
        return connect(listener.address, **options), accepting.result()


def connect_for_tasks(address, **options):
    return asyncio.run(ferrule.aio.connect(address, **options))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    deadline = time.monotonic() + parser.parse_args().seconds
    flows, others = [], []
    with ThreadPoolExecutor(100) as pool:
        for transport, room in itertools.product(("shm", "tcp"), (1 << 18, 1 << 24)):
            ends = open_pair(transport, ferrule.connect, max_buffered=room)
            for tag, (near, far) in enumerate([ends, ends[::-1]] * 2):
                flows.append(
                    (pool.submit(send, near, tag, deadline), pool.submit(receive, far, tag))
                )
            others.append(pool.submit(access, *ends, room, deadline))
        for transport in "shm", "tcp":
            awaited, server = open_pair(transport, connect_for_tasks)
            for tag in range(2):
                receiving = pool.submit(asyncio.run, receive_in_task(awaited, tag))
                flows.append((pool.submit(send, server, tag, deadline), receiving))
            others.append(pool.submit(churn, transport, deadline))
        counts = [(sending.result(), receiving.result()) for sending, receiving in flows]
        rounds = [other.result() for other in others]
    assert all(sent == received for sent, received in counts), counts
    gil = "with" if getattr(sys, "_is_gil_enabled", lambda: True)() else "without"
    messages = sum(sent for sent, _ in counts)
    print(f"{messages:,} messages and {sum(rounds):,} other rounds checked, {gil} the GIL")


if __name__ == "__main__":
    main()
