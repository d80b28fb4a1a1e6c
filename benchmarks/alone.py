"""Cases that are about ferrule's own scaling. Each starts a server process and returns figures."""

import asyncio
import contextlib
import itertools
import os
import resource
import statistics
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ferrule
import ferrule.aio

ROOT = Path(__file__).parents[1]
PING = b"12345678"
PINGS = 5000
CALLS_PER_TURN = 100
SELECTOR_REPORT = "dd"  # processor seconds, and resident KiB


@contextlib.contextmanager
def server(role, transport, *numbers):
    """Runs on one core, and meanwhile this process on another."""
    command = [sys.executable, "-m", "benchmarks.alone", role, transport, *map(str, numbers)]
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[-1:])  # which the server inherits
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            os.sched_setaffinity(0, cores[:1])
            yield process.stdout.readline().strip()
        finally:
            os.sched_setaffinity(0, cores)
            process.kill()


def listen(transport):
    listener = ferrule.listen(f"{transport}://127.0.0.1:0")
    print(listener.address, flush=True)
    return listener


async def listen_for_streams(on_caller):
    listener = await asyncio.start_server(on_caller, "127.0.0.1", 0)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await listener.serve_forever()


def serve_echo(transport, count):
    """A task waits on each connection."""

    async def echo(connection):
        while True:
            await connection.send(await connection.recv())

    async def main():
        listener = await ferrule.aio.listen(f"{transport}://127.0.0.1:0")
        print(listener.address, flush=True)
        tasks = [asyncio.create_task(echo(await listener.accept())) for _ in range(count)]
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())


def serve_echo_streams(_transport, _count):
    async def echo(reader, writer):
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                writer.write(await reader.readexactly(len(PING)))

    asyncio.run(listen_for_streams(echo))


def serve_selector(transport):
    """Echoes, and answers an empty message with what it has used."""
    listener, selector = listen(transport), ferrule.Selector()
    selector.register(listener)
    with contextlib.suppress(ferrule.Error):
        while True:
            for item in selector.select():
                if item is listener:
                    selector.register(listener.accept())
                elif message := item.recv():
                    item.send(message)
                else:
                    item.send(struct.pack(SELECTOR_REPORT, time.process_time(), resident_kib()))


def serve_flood(transport, count, size):
    """Each connection gets about 64 KiB in its turn."""
    listener, data = listen(transport), b"x" * size
    connections = [listener.accept() for _ in range(count)]
    with contextlib.suppress(ferrule.Error):
        for connection in itertools.cycle(connections):
            for _ in range(1 + 65536 // size):
                connection.send(data)


def serve_tags(transport):
    connection = listen(transport).accept()
    with contextlib.suppress(ferrule.Error):
        while True:
            for tag in range(*map(int, connection.recv().split())):
                connection.send(PING, tag=tag)
            connection.send(b"")


def serve_callers(transport, requests):
    listener = listen(transport)
    while True:
        with listener.accept() as connection:
            for _ in range(requests):
                connection.send(connection.recv())


def serve_awaited_callers(transport, requests):
    async def main():
        listener = await ferrule.aio.listen(f"{transport}://127.0.0.1:0")
        print(listener.address, flush=True)
        while True:
            async with await listener.accept() as connection:
                for _ in range(requests):
                    await connection.send(await connection.recv())

    asyncio.run(main())


def serve_streams(_transport, requests):
    async def answer(reader, writer):
        for _ in range(requests):
            writer.write(await reader.readexactly(len(PING)))
        writer.close()

    on_caller = answer if requests else lambda _, writer: writer.close()  # which needs no task
    asyncio.run(listen_for_streams(on_caller))


def resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1024


def latency_us(connection, average=statistics.median):
    trips = []
    for _ in range(PINGS):
        start = time.perf_counter()
        connection.send(PING)
        connection.recv()
        trips.append(time.perf_counter() - start)
    return average(trips) / 2 * 1e6


def many_connections(transport, count):
    """One is timed alone, then among others that have carried a message and wait for another."""
    with server("echo", transport, count) as address:
        connections = [ferrule.connect(address)]
        alone = latency_us(connections[0])
        before = resident_kib()
        connections += [ferrule.connect(address) for _ in range(count - 1)]
        for connection in connections:
            connection.send(bytes(1000))
            connection.recv()
        result = {"KiB_each": (resident_kib() - before) / (count - 1)} if count >= 100 else {}
        active, *idle = connections
        waiting = [connection.irecv() for connection in idle]
        among = latency_us(active)
        start, cpu = time.perf_counter(), time.process_time()
        with contextlib.suppress(TimeoutError):
            ferrule.wait([*waiting, active.irecv()], timeout=0.5)
        idle_cpu = (time.process_time() - cpu) / (time.perf_counter() - start)
        for connection in connections:
            connection.abort()
    return {
        "alone_us": alone,
        "among_others/alone": among / alone,
        "idle_cpu_percent": 100 * idle_cpu,
        **result,
    }


def beside_sleepers(transport, count):
    """A connection is timed alone, then while `count` other threads wait on it for other tags."""
    with server("echo", transport, 1) as address, ThreadPoolExecutor(count) as pool:
        connection = ferrule.connect(address)
        try:
            alone = latency_us(connection, statistics.mean)
            for tag in range(1, count + 1):
                pool.submit(connection.recv, tag=tag)
            time.sleep(0.1)
            return {"mean_alone_us": alone, "beside_us": latency_us(connection, statistics.mean)}
        finally:
            connection.abort()


def matching(transport, count):
    """The cost of taking a queued message by its tag, in ns, newest first and ten at a time: with
    no others queued, with `count` others, and while all of those are taken too.
    """

    def fill(first, stop):
        connection.send(f"{first} {stop}".encode())
        connection.recv()

    def take_ten(first):
        start = time.perf_counter()
        for tag in range(first + 9, first - 1, -1):
            connection.recv(tag=tag)
        return (time.perf_counter() - start) / 10 * 1e9

    def fill_and_take_ten(first):
        fill(first, first + 10)
        return take_ten(first)

    costs, past = {"alone": [], "among_others": [], "taking_all": []}, 1000 + count
    with server("tags", transport) as address, ferrule.connect(address) as connection:
        for _ in range(5):
            costs["alone"] += [fill_and_take_ten(past) for _ in range(400)]
            fill(1000, past)
            costs["among_others"] += [fill_and_take_ten(past) for _ in range(400)]
            costs["taking_all"] += map(take_ten, range(past - 10, 990, -10))
    medians = {kind: statistics.median(values) for kind, values in costs.items()}
    return medians | {"among_others/alone": medians["among_others"] / medians["alone"]}


def call(address, requests):
    for _ in range(CALLS_PER_TURN):
        with ferrule.connect(address) as connection:
            for _ in range(requests):
                connection.send(PING)
                connection.recv()
            with contextlib.suppress(ferrule.Closed):
                connection.recv()


async def call_awaited(address, requests):
    for _ in range(CALLS_PER_TURN):
        async with await ferrule.aio.connect(address) as connection:
            for _ in range(requests):
                await connection.send(PING)
                await connection.recv()
            with contextlib.suppress(ferrule.Closed):
                await connection.recv()


async def call_streams(port, requests):
    for _ in range(CALLS_PER_TURN):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(port))
        for _ in range(requests):
            writer.write(PING)
            await reader.readexactly(len(PING))
        await reader.read()
        writer.close()
        await writer.wait_closed()


def opening(requests, turns=20):
    """Connections each second, one after another: each is opened, carries its requests and their
    replies, and is closed by the server. The kinds take short turns, since they differ by less
    than a shared machine drifts.
    """
    kinds = {
        "asyncio": ("streams", "tcp", call_streams),
        "tcp": ("callers", "tcp", call),
        "tcp_awaited": ("awaited_callers", "tcp", call_awaited),
        "shm": ("callers", "shm", call),
    }
    seconds = dict.fromkeys(kinds, 0.0)
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack, asyncio.Runner() as runner:
        addresses = {}
        for kind, (role, transport, _) in kinds.items():
            os.sched_setaffinity(0, cores)
            addresses[kind] = stack.enter_context(server(role, transport, requests))
        for turn in range(turns + 1):
            for kind, (_, _, dial) in kinds.items():
                start = time.perf_counter()
                if coroutine := dial(addresses[kind], requests):
                    runner.run(coroutine)
                if turn:  # the first loads modules
                    seconds[kind] += time.perf_counter() - start
    rates = {kind: turns * CALLS_PER_TURN / seconds[kind] for kind in kinds}
    return rates | {f"{kind}/asyncio": rates[kind] / rates["asyncio"] for kind in list(kinds)[1:3]}


def importing():
    script = "import time; t = time.perf_counter(); import ferrule; print(time.perf_counter() - t)"
    return {"ms": 1e3 * float(subprocess.check_output([sys.executable, "-c", script]))}


def allow_many_descriptors():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    globals()[f"serve_{sys.argv[1]}"](sys.argv[2], *map(int, sys.argv[3:]))
