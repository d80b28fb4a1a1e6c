"""Cases in which many tasks share one event loop. The transport "streams" is asyncio's, on TCP."""

import asyncio
import time

import ferrule.aio
from benchmarks.alone import PING, server

SECONDS = 0.5


class Stream:
    """asyncio's streams, as far as a request needs a connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def send(self, data):
        self.writer.write(data)

    def recv(self):
        return self.reader.readexactly(len(PING))

    def abort(self):
        self.writer.transport.abort()


async def connect(address):
    if address.isdigit():
        return Stream(*await asyncio.open_connection("127.0.0.1", int(address)))
    return await ferrule.aio.connect(address)


def run(measure, role, transport, count, *numbers):
    """Calls `measure` with `count` connections to a new server."""

    async def main(address):
        connections = [await connect(address) for _ in range(count)]
        try:
            return await measure(connections)
        finally:
            for connection in connections:
                connection.abort()

    with server(role, transport, count, *numbers) as address:
        return asyncio.run(main(address))


def timer_delay(transport, count, size):
    """How late a 1 ms timer fires while a task on each connection receives a flood."""

    async def drain(connection, buffer):
        nonlocal received
        while True:
            await connection.recv_into(buffer)
            received += 1

    async def measure(connections):
        tasks = [asyncio.create_task(drain(each, bytearray(size))) for each in connections]
        delays, first = [], time.perf_counter()
        for _ in range(1000):
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            delays.append((time.perf_counter() - start) * 1e3 - 1)
        rate = received / (time.perf_counter() - first)
        for task in tasks:
            task.cancel()
        delays.sort()
        return {"p99_ms": delays[990], "worst_ms": delays[-1], "messages/s": rate}

    received = 0
    return run(measure, "flood", transport, count, size)


async def request(connection):
    await connection.send(PING)
    await connection.recv()


def run_requests(measure, transport, count):
    return run(measure, "echo_streams" if transport == "streams" else "echo", transport, count)


def callers(transport, count, tasks_each):
    """Each task makes one request after another. Fairness is the least served over the mean."""

    async def call(connection, end):
        made = 0
        while time.perf_counter() < end:
            await request(connection)
            made += 1
        return made

    async def measure(connections):
        start = time.perf_counter()
        calls = [call(each, start + SECONDS) for each in connections * tasks_each]
        made = await asyncio.gather(*calls)
        rate = sum(made) / (time.perf_counter() - start)
        return {"requests/s": rate, "fairness": min(made) * len(made) / sum(made)}

    return run_requests(measure, transport, count)


def fan_out(transport, count):
    """A request goes out on every connection at once, and the next when all have answered."""

    async def measure(connections):
        start, made = time.perf_counter(), 0
        while time.perf_counter() < start + SECONDS:
            await asyncio.gather(*map(request, connections))
            made += count
        return {"requests/s": made / (time.perf_counter() - start)}

    return run_requests(measure, transport, count)
