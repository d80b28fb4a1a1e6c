"""A service with timeouts and an orderly shutdown, and a client that puts it through both.

python examples/service.py                # starts the service itself, and stops it by SIGTERM
python examples/service.py serve ADDRESS

A request is a message on tag 0: a number, and the seconds that its work takes. The reply has that
number as its tag.
"""

import asyncio
import contextlib
import itertools
import signal
import struct
import sys

import ferrule

REQUEST = struct.Struct("<Id")
MAX_UNDER_WAY = 64  # requests of one client
WORK_TIMEOUT = 2
SEND_TIMEOUT = 5  # for a client that does not read its replies
IDLE_TIMEOUT = 60


async def answer(connection, number, seconds):
    """Always replies, since a client that has given up still has a `discard` waiting."""
    try:
        await asyncio.wait_for(asyncio.sleep(seconds), WORK_TIMEOUT)
        reply = b"done"
    except TimeoutError:
        reply = b"took too long"
    try:
        await connection.send(reply, tag=number, timeout=SEND_TIMEOUT)
    except OSError:
        connection.abort("a reply could not be sent")


async def read_requests(connection, tasks):
    places = asyncio.Semaphore(MAX_UNDER_WAY)
    try:
        while await places.acquire():
            number, seconds = REQUEST.unpack(await connection.recv(timeout=IDLE_TIMEOUT))
            task = tasks.create_task(answer(connection, number, max(0, seconds)))
            task.add_done_callback(lambda _: places.release())
    except (ferrule.Closed, TimeoutError):
        pass
    except (OSError, struct.error):
        connection.abort("a request could not be read")


async def attend(request, stopping):
    """Takes requests until the client or the service ends, and closes once each has its reply."""
    with contextlib.suppress(OSError):  # one client's failure is not the service's
        async with await request.accept() as connection, asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(read_requests(connection, tasks))
            stopped = tasks.create_task(stopping.wait())
            await asyncio.wait([reading, stopped], return_when=asyncio.FIRST_COMPLETED)
            reading.cancel()
            stopped.cancel()


async def serve(address):
    stopping = asyncio.Event()
    async with ferrule.aio.listen(address, max_message_size=REQUEST.size) as listener:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, listener.close)
        async with asyncio.TaskGroup() as tasks:
            print(listener.address, flush=True)
            async for request in listener:
                tasks.create_task(attend(request, stopping))
            stopping.set()


class Client:
    """Any number of tasks may ask at once."""

    def __init__(self, connection):
        self.connection, self.numbers = connection, itertools.count(1)

    async def ask(self, seconds, timeout):
        number = next(self.numbers)
        await self.connection.send(REQUEST.pack(number, seconds), timeout=timeout)
        try:
            return (await self.connection.recv(tag=number, timeout=timeout)).decode()
        except (TimeoutError, asyncio.CancelledError):
            self.connection.discard(tag=number)
            raise


async def demonstrate():
    command = sys.executable, __file__, "serve", "127.0.0.1:0"
    service = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        address = (await service.stdout.readline()).decode().strip()
        async with ferrule.aio.connect(address) as connection:
            client = Client(connection)
            try:
                await client.ask(1, timeout=0.01)
            except TimeoutError:
                print("a slow request timed out")
            under_way = asyncio.create_task(client.ask(60, timeout=30))
            await asyncio.sleep(0)
            print("a quick one:", await client.ask(0, timeout=30))
            service.terminate()
            print("one under way at shutdown:", await under_way)
            async for message in connection:
                print("unexpected:", message)
            print("late replies still queued:", connection.stats()["queued_by_tag"])
        print("the service exited with status", await service.wait())
    finally:
        if service.returncode is None:
            service.kill()


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[2]) if sys.argv[1:2] == ["serve"] else demonstrate())
