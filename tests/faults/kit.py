"""What the fault tests share. It loads no pytest, so that their other processes start quickly."""

import concurrent.futures
import contextlib
import functools
import gc
import inspect
import os
import random
import socket
import subprocess
import threading
import time

import ferrule

PATIENCE = 60
GUEST = os.environ.get("RDMA_VM_A")
LOOPBACK = f"{GUEST or '127.0.0.1'}:0"
TRANSPORTS = ("rdma",) if GUEST else ("tcp", "shm")
FRONTS = ("blocking", "asyncio")
KiB, MiB = 1 << 10, 1 << 20
# Either side of each size at which a message takes another path.
SIZES = (8, 104, 105, 4 * KiB, 40 * KiB, 64 * KiB, 64 * KiB + 1, 192 * KiB, MiB, 5 * MiB + 3)

_NOISE = random.Random(0).randbytes(65521)


def payload(number, size):
    """Begins with its number, and differs from another's all along."""
    start = number * 251 % len(_NOISE)
    body = (_NOISE[start:] + _NOISE[:start]) * (size // len(_NOISE) + 1)
    return (number.to_bytes(8, "little") + body[: max(0, size - 8)])[:size]


def number_of(message):
    """Raises unless the message is a whole `payload`."""
    number = int.from_bytes(message[:8], "little")
    assert bytes(message) == payload(number, len(message)), f"message {number} is torn"
    return number


class Awaited:
    """An object of `ferrule.aio` that a thread can call: each call is a task on one loop."""

    def __init__(self, inner, loop):
        self.inner, self._loop = inner, loop

    def __getattr__(self, name):
        value = getattr(self.inner, name)
        return functools.partial(self.call, value) if callable(value) else value

    def call(self, function, *args, **options):
        import asyncio

        async def run():
            result = function(*args, **options)
            waits = inspect.isawaitable(result) and not isinstance(result, ferrule.aio.Operation)
            return await result if waits else result

        result = asyncio.run_coroutine_threadsafe(run(), self._loop).result()
        of_aio = any(hasattr(result, name) for name in ("__aenter__", "accept", "wait"))
        return Awaited(result, self._loop) if of_aio else result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@functools.cache
def front_named(name):
    if name == "blocking":
        return ferrule
    import asyncio

    from ferrule import aio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return Awaited(aio, loop)


def background(function, *args, **options):
    """A future for a call on a thread of its own. `ended` is when it returned or raised."""
    future = concurrent.futures.Future()

    def run():
        try:
            settle = functools.partial(future.set_result, function(*args, **options))
        except BaseException as error:
            settle = functools.partial(future.set_exception, error)
        future.ended = time.monotonic()
        settle()

    threading.Thread(target=run, daemon=True).start()
    return future


def error_of(function, *args, **options):
    try:
        function(*args, **options)
    except OSError as error:
        return error.with_traceback(None)
    return None


def eventually(condition, what="it never happened"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, what
        time.sleep(0.005)
    return value


def quickest(attempt, bound, tries=10):
    """A busy machine can hold up any one attempt, but a fault in ferrule holds up all."""
    times = []
    while len(times) < tries:
        times.append(attempt())
        if times[-1] < bound:
            return
    raise AssertionError(f"no attempt took under {bound} s: {times}")


def pair(front, transport, address=LOOPBACK, **options):
    """Both ends of a connection, in this process."""
    with front.listen(address, transports=[transport], **options) as listener:
        dialing = background(front.connect, listener.address, transports=[transport], **options)
        server = listener.accept(timeout=PATIENCE)
        return dialing.result(PATIENCE), server


def fork_sleeping_child():
    started, tell = os.pipe()
    if not (pid := os.fork()):
        os.write(tell, b"!")
        time.sleep(PATIENCE)
        os._exit(0)
    os.read(started, 1)  # until `fork` returns there, the child holds the listener too
    return pid


def listen_in(my, transport, options=None, address=LOOPBACK):
    my.listener = ferrule.listen(address, transports=[transport], **options or {})
    return my.listener.address


def accept_in(my):
    my.connection = my.listener.accept(timeout=PATIENCE)


def connect_to(puppet, front, transport, address=LOOPBACK, **options):
    """The other end is the puppet's `my.connection`."""
    address = puppet.call(listen_in, transport, options, address)
    puppet.start(accept_in)
    connection = front.connect(address, transports=[transport], **options)
    puppet.result()
    assert connection.transport == transport
    return connection


def echo(connection):
    with contextlib.suppress(ferrule.Closed):
        while True:
            connection.send(connection.recv())


def send_and_forget(address):
    connection = ferrule.connect(address)
    for number in range(50):
        connection.isend(payload(number, MiB if number == 49 else 64))


def round_trip(client, server, size=100):
    sending = background(client.send, payload(1, size))
    assert server.recv(timeout=PATIENCE) == payload(1, size)
    sending.result(PATIENCE)
    server.send(b"back")
    assert client.recv(timeout=PATIENCE) == b"back"


class Bystander:
    """A healthy connection that carries checked traffic for as long as the block lasts."""

    def __init__(self, client, server):
        self._client, self._done = client, threading.Event()
        self._echo, self._talk = background(echo, server), background(self._run)

    def _run(self):
        for number in range(1 << 62):
            last = self._done.wait(0.2 if GUEST else 0.02)  # or it takes all of an emulated CPU
            message = payload(number, 300 * KiB if number % 8 == 1 else 64)
            self._client.send(message, timeout=PATIENCE)
            assert self._client.recv(timeout=PATIENCE) == message
            if last:
                break
        self._client.close(timeout=PATIENCE)

    def finish(self):
        self._done.set()
        self._talk.result(PATIENCE)
        self._echo.result(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.finish()


def start_bystander(my, front="blocking", transport="tcp", address=LOOPBACK):
    my.bystander = Bystander(*pair(front_named(front), transport, address))


def finish_bystander(my):
    my.bystander.finish()


def status(field, pid="self"):
    """A figure from /proc/PID/status; sizes are in bytes."""
    with open(f"/proc/{pid}/status") as lines:
        words = next(line.split() for line in lines if line.startswith(f"{field}:"))
    return int(words[1]) * (KiB if words[-1] == "kB" else 1)


def tcp_socket_of(connection):
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(fd, socket.AF_INET, 1) as sock:
            if sock.getsockname() == ("127.0.0.1", connection.local_address.port):
                return sock.dup()
    raise AssertionError("it has no socket")


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def processor_time(pid):
    with open(f"/proc/{pid}/stat") as stat:
        fields = stat.read().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def footprint():
    gc.collect()
    with open("/proc/self/maps") as maps:
        mappings = len(maps.readlines())
    return {
        "descriptors": descriptors(),
        "threads": status("Threads"),
        "mappings": mappings,
        "memory": status("RssAnon") + status("RssShmem"),
    }


def shell(*commands):
    environment = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    for command in commands:
        done = subprocess.run(command.split(), env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}: {done.stderr}"
