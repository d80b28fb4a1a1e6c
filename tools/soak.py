"""Processes talk while they are killed, stopped and cut off, and every message is accounted for.

    python tools/soak.py --seconds 900 --seed 1

It runs in a network namespace of its own, so it needs unshare, iproute2 and nftables, and no root.
In the guest of tools/rdma-vm, as `make soak-rdma` runs it, the connections are RDMA instead.
The seed fixes each process's choices, though not how they interleave.
"""

import argparse
import asyncio
import collections
import concurrent.futures
import contextlib
import ctypes
import faulthandler
import inspect
import itertools
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import ferrule
from ferrule import aio

WORKERS = 4
MORTAL = (2, 3)  # the others live throughout, so that a hang or a leak has time to show
FIRST_PORT = 7000
GUEST = os.environ.get("RDMA_VM_A")
HOST, SOURCE = (GUEST, os.environ["RDMA_VM_B"]) if GUEST else ("127.0.0.1", None)
CABLE = ("veth0", "veth1")  # the guest's
MESSAGES = 30 if GUEST else 300  # from each end at most; the guest is emulated
PEER_TIMEOUT = 2
HARMLESS_CUT = 0.4
HANG_TICKS = 90  # of a second; ticks, so that suspending the whole run is harmless
NOISE = random.Random(0).randbytes(9 << 20)
EXPOSED = 1 << 20
OPTIONS = {"peer_timeout": PEER_TIMEOUT, "handshake_timeout": 1e6, "secret": "soak"}


def way_to(index):
    """A worker's address, and the options of both ends. RDMA has two handshakes, and TLS or not."""
    address = f"{HOST}:{FIRST_PORT + index}"
    if not GUEST:
        return address, OPTIONS
    options = {**OPTIONS, "transports": ["rdma"], "secret": index == 2 and OPTIONS["secret"]}
    options["handshake_timeout"] = 30  # after a cut, the kernel can take minutes to repeat a step
    return f"rdma://{address}" if index in (0, 3) else address, options


class Side(ctypes.Structure):
    """One end's account, in a shared file, so that it outlives a killed process."""

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("pid", "port", "sent", "flushed", "received")),
        *((name, ctypes.c_int64) for name in ("bytes", "cancels", "aborted")),
        *((name, ctypes.c_double) for name in ("began", "ended")),
        *((name, ctypes.c_char * 16) for name in ("transport", "ending")),
    )


def open_account(path):
    """The dialer's side, and the listener's."""
    with open(path, "a+b") as file:
        file.truncate(ctypes.sizeof(Side * 2))
        return (Side * 2).from_buffer(mmap.mmap(file.fileno(), 0))


def report(path):
    return path.name, [
        {n: getattr(side, n) for n, _ in Side._fields_} for side in open_account(path)
    ]


def message(salt, number, size):
    start = (salt + number * 7919) % (1 << 20)
    made = bytearray(number.to_bytes(8, "little") + size.to_bytes(8, "little"))
    made += memoryview(NOISE)[start : start + size]
    return made


async def result(value):
    """The same code drives both fronts: with the blocking one it never suspends."""
    waits = inspect.isawaitable(value) and not isinstance(value, ferrule.aio.Operation)
    return await value if waits else value


class Conversation:
    """Each side sends for a while. The listener then says so, and the dialer closes."""

    def __init__(self, worker, connection, name, *, dialed):
        self.worker, self.connection, self.dialed = worker, connection, dialed
        self.side = open_account(worker.folder / name)[not dialed]
        self.side.pid, self.side.transport = os.getpid(), connection.transport.encode()
        self.seed = name
        self.salts = [random.Random(f"{self.seed} {n}").getrandbits(20) for n in (0, 1)]
        self.peer_is_done = concurrent.futures.Future()

    async def run(self):
        with self.worker.watched(self.seed):
            reading = self.worker.spawn(self.read())
            getting = self.worker.spawn(self.get())
            with contextlib.suppress(ferrule.Closed, ferrule.PeerLost):
                await self.write()
            await self.worker.join(reading)
            await self.worker.join(getting)

    async def get(self):
        """Each side exposes the same bytes, and gets some of the other's."""
        rng, connection = random.Random(f"{self.seed} get {self.dialed}"), self.connection
        with contextlib.suppress(ferrule.Closed, ferrule.PeerLost):
            self.region = connection.expose(memoryview(NOISE)[:EXPOSED])
            connection.isend(self.region.key, tag=1)
            key = await result(connection.recv(tag=1))
            for _ in range(MESSAGES // 4):
                into = bytearray(int(EXPOSED ** rng.random()))
                offset, timeout = rng.randrange(EXPOSED - len(into) + 1), rng.choice([None, 1e-3])
                with contextlib.suppress(TimeoutError):
                    await result(connection.get(key, into, offset=offset, timeout=timeout))
                    assert into == NOISE[offset : offset + len(into)], f"{self.seed}: a wrong get"
                into.clear()  # raises if ferrule still holds it

    async def write(self):
        rng, connection, side = (
            random.Random(f"{self.seed} {self.dialed}"),
            self.connection,
            self.side,
        )
        largest, count = rng.choice([7, 12, 18, 23]), rng.randrange(MESSAGES)
        aborts_at = rng.randrange(count + 1) if rng.random() < 0.06 else None
        while side.sent not in (count, aborts_at):
            data = message(self.salts[self.dialed], side.sent, int(2 ** rng.uniform(0, largest)))
            with ferrule.register(data if rng.random() < 0.5 else []):
                sent = await self.send(rng, data)
            side.sent, side.cancels = side.sent + sent, side.cancels + (not sent)
            data[:] = bytes(len(data))
            if rng.random() < 0.02:
                await result(connection.flush())
                side.flushed = side.sent
        if side.sent == aborts_at:
            side.aborted = True
            connection.abort()
        elif self.dialed:
            await self.worker.join(self.peer_is_done)
            for _ in range(3):  # left for the close to deliver
                connection.isend(message(self.salts[True], side.sent, 1 << rng.randrange(largest)))
                side.sent += 1
            await result(connection.close(timeout=None))
        else:
            await result(connection.send(b""))

    async def send(self, rng, data):
        timeout, way = rng.choice([None, None, 0, 1e-4, 1e-3, 1e-2]), rng.randrange(3)
        try:
            if way == 0:
                await result(self.connection.send(data, timeout=timeout))
            elif way == 1:
                with memoryview(data) as view, view[:9] as head, view[9:] as rest:
                    await result(self.connection.send_parts([head, rest], timeout=timeout))
            else:
                operation = self.connection.isend(data)
                with contextlib.suppress(TimeoutError):
                    await result(operation.wait(timeout=timeout))
                if operation.cancel():
                    return False
                await result(operation.wait())
        except TimeoutError:
            return False
        return True

    async def read(self):
        rng, side = random.Random(f"{self.seed} read {self.dialed}"), self.side
        try:
            while True:
                data = await self.receive(rng)
                if data is None:
                    side.cancels += 1
                elif not data:
                    self.peer_is_done.set_result(None)
                elif data == message(self.salts[not self.dialed], side.received, len(data) - 16):
                    side.received += 1
                    side.bytes += len(data)
                else:
                    raise AssertionError(f"{self.seed}: message {side.received} is {data[:16]}...")
        except (ferrule.Closed, ferrule.PeerLost) as error:
            side.ended, side.ending = time.monotonic(), type(error).__name__.encode()
        if not self.peer_is_done.done():
            self.peer_is_done.set_result(None)

    async def receive(self, rng):
        connection, way = self.connection, rng.randrange(3)
        timeout = rng.choice([None, 0, 1e-4, 1e-3, 1e-2])
        try:
            if way == 0:
                return await self.worker.limited(connection.recv, timeout)
            if way == 1:
                return b"".join(await self.worker.limited(connection.recv_parts, timeout))
            buffer = bytearray((await result(connection.probe())).size)
            try:
                return buffer[: await self.worker.limited(connection.recv_into, timeout, buffer)]
            except ferrule.BufferTooSmall:  # what was probed has been withdrawn
                return None
            finally:
                buffer.clear()  # raises if ferrule still holds it
        except (TimeoutError, ferrule.Withdrawn):  # a probed message may go at any later time
            return None


class Worker:
    """Serves at its own port, and dials the others, until its standard input ends."""

    def __init__(self, index, seed, folder):
        self.index, self.seed, self.folder = index, seed, Path(folder)
        self.front = aio if index % 2 else ferrule
        self.conversations, self.stopping = {}, False

    def main(self):
        if self.front is aio:
            self.loop = asyncio.new_event_loop()
            threading.Thread(target=self.loop.run_forever, daemon=True).start()
        self.spawn(self.serve())
        dialers = [self.spawn(self.dial(lane)) for lane in range(2)]
        threading.Thread(target=self.watch, daemon=True).start()
        sys.stdin.readline()
        self.stopping = True
        concurrent.futures.wait(dialers)
        print("done", flush=True)
        sys.stdin.read()  # until nobody dials any more
        while self.conversations:
            time.sleep(0.05)

    def spawn(self, coroutine):
        async def or_die():
            try:
                await coroutine
            except BaseException:
                traceback.print_exc()
                os._exit(1)

        def run_to_the_end():
            with contextlib.suppress(StopIteration):
                or_die().send(None)
            future.set_result(None)

        if self.front is aio:
            return asyncio.run_coroutine_threadsafe(or_die(), self.loop)
        future = concurrent.futures.Future()
        threading.Thread(target=run_to_the_end, daemon=True).start()
        return future

    async def join(self, future):
        await result(asyncio.wrap_future(future) if self.front is aio else future.result())

    async def limited(self, call, timeout, *args):
        if self.front is ferrule:
            return call(*args, timeout=timeout)
        async with asyncio.timeout(timeout):  # which cancels the task
            return await call(*args)

    @contextlib.contextmanager
    def watched(self, name):
        self.conversations[key := object()] = name
        try:
            yield
        finally:
            del self.conversations[key]

    def watch(self):
        """A conversation hangs if neither side's counts move."""
        since = {}
        for tick in itertools.count():
            states = [
                (name, *(side.sent + side.received for side in open_account(self.folder / name)))
                for name in self.conversations.copy().values()
            ]
            since = {state: since.get(state, tick) for state in states}
            for (name, *_), first in since.items():
                if tick - first > HANG_TICKS:
                    print(f"it hangs: {report(self.folder / name)}", file=sys.stderr)
                    faulthandler.dump_traceback()
                    os._exit(1)
            time.sleep(1)

    async def serve(self):
        (address, options), room = way_to(self.index), 1 << 17 + 3 * self.index
        listener = await result(self.front.listen(address, max_buffered=room, **options))
        print("listening", flush=True)
        with contextlib.suppress(ferrule.Closed):  # at exit
            while True:
                connection = await result(listener.accept())
                name = connection.private_data.decode()
                self.spawn(Conversation(self, connection, name, dialed=False).run())

    async def dial(self, lane):
        rng = random.Random(f"{self.seed} {lane}")
        for number in itertools.takewhile(lambda _: not self.stopping, itertools.count()):
            name, port = f"{self.seed}-{lane}-{number}", FIRST_PORT + rng.randrange(WORKERS)
            side = open_account(self.folder / name)[0]
            side.pid, side.port, side.began = os.getpid(), port, time.monotonic()
            address, common = way_to(port - FIRST_PORT)
            options = {
                "private_data": name.encode(),
                "source": SOURCE,
                "transports": [rng.choice(["tcp", "shm"])],
                "max_buffered": rng.choice([0, 1 << 12, 1 << 20, 1 << 26]),
                **common,
            }
            try:
                with self.watched(name):
                    dialing = self.front.connect(address, timeout=None, **options)
                    connection = await result(dialing)
            except (ConnectionError, ferrule.TransportUnavailable):
                side.ending = b"unopened"
                await result(asyncio.sleep(0.05) if self.front is aio else time.sleep(0.05))
            else:
                await Conversation(self, connection, name, dialed=True).run()


@contextlib.contextmanager
def port_cut(port):
    rules = f"tcp sport {port} drop; tcp dport {port} drop;"
    table = f"table inet cut {{ chain in {{ type filter hook input priority 0; {rules} }}; }}"
    subprocess.run(["nft", table], check=True)
    yield
    subprocess.run(["nft", "delete table inet cut"], check=True)


@contextlib.contextmanager
def cable_cut():
    def at_both_ends(command):
        script = "".join(f"qdisc {command.format(end)}\n" for end in CABLE)
        subprocess.run(["tc", "-batch", "-"], input=script, text=True, check=True)

    at_both_ends("add dev {} root netem loss 100%")
    try:
        yield
    finally:
        at_both_ends("delete dev {} root")


@contextlib.contextmanager
def long_packet_queue():
    """Soft-RoCE breaks connections when the usual one overflows."""
    setting = Path("/proc/sys/net/core/netdev_max_backlog")
    usual = setting.read_text()
    setting.write_text("20000")
    try:
        yield
    finally:
        setting.write_text(usual)


class Supervisor:
    def __init__(self, seed, folder):
        self.seed, self.folder, self.rng = seed, Path(folder), random.Random(seed)
        self.killed, self.cuts, self.faults = set(), [], collections.Counter()
        self.seconds, self.lives = 0.0, itertools.count()
        self.workers = [self.start(index) for index in range(WORKERS)]
        for worker in self.workers:  # or a brief run could be over before they have started
            worker.stdout.readline()

    def start(self, index):
        role = ["--worker", str(index), f"{self.seed}.{next(self.lives)}", self.folder]
        pipe = subprocess.PIPE
        return subprocess.Popen([sys.executable, __file__, *role], stdin=pipe, stdout=pipe)

    def sleep(self, seconds):
        """Counts only the time asked for, so a run that is suspended is not cut short."""
        for _ in range(10):
            time.sleep(seconds / 10)
        self.seconds += seconds
        for worker in self.workers:
            if worker.poll() is not None:
                sys.exit(f"a worker ended with {worker.returncode}")

    def kill(self):
        index = self.rng.choice(MORTAL)
        with self.workers[index] as victim:
            self.killed.add(victim.pid)
            victim.kill()
        self.workers[index] = self.start(index)

    def stop(self):
        victim = self.rng.choice(self.workers)
        victim.send_signal(signal.SIGSTOP)
        self.sleep(self.rng.choice([0.05, 0.5, 2 * PEER_TIMEOUT]))
        victim.send_signal(signal.SIGCONT)

    def cut(self, seconds=HARMLESS_CUT / 4):
        port, began = FIRST_PORT + self.rng.randrange(WORKERS), time.monotonic()
        with cable_cut() if GUEST else port_cut(port):
            self.sleep(seconds)
        if time.monotonic() - began > HARMLESS_CUT:
            self.cuts.append((port, began, time.monotonic()))

    def long_cut(self):
        self.cut(2.5 * PEER_TIMEOUT)

    def run(self, seconds):
        while self.seconds < seconds:
            faults = [self.kill, self.kill, self.stop, self.cut, self.cut, self.long_cut]
            for fault in self.rng.sample(faults, len(faults)):
                if self.seconds < seconds:
                    self.sleep(self.rng.uniform(1, 3))
                    fault()
                    self.faults[fault.__name__] += 1
        for worker in self.workers:
            os.write(worker.stdin.fileno(), b"stop dialing\n")
        for worker in self.workers:
            while worker.stdout.readline() == b"listening\n":
                pass
        for worker in self.workers:
            worker.stdin.close()
        if any(statuses := [worker.wait() for worker in self.workers]):
            sys.exit(f"the workers ended with {statuses}")

    def cause_of_loss(self, dialer, listener):
        sides = dialer, listener
        if any(side.pid in self.killed and not side.ending for side in sides):
            return "a kill"
        if dialer.aborted or listener.aborted:
            return "an abort"
        if dialer.ending == b"unopened" or not listener.pid:
            return "never opening"
        if dialer.ending == listener.ending == b"Closed" and dialer.sent == listener.received:
            return None
        ended = max(side.ended for side in sides)
        # A reader may see its own side close, and the process then die with the close half done.
        if any(side.pid in self.killed and side.ending == b"Closed" for side in sides):
            return "a kill"
        for port, began, mended in self.cuts:
            if (GUEST or port == dialer.port) and began < ended and dialer.began < mended:
                return None if dialer.transport == b"shm" else "a cut"
        return None

    def audit(self):
        """Returns the totals, and what is wrong."""
        totals, problems = collections.Counter(), []
        for path in self.folder.iterdir():
            sides = open_account(path)
            cause = self.cause_of_loss(*sides)
            totals[f"connections ended by {cause or 'a clean close'}"] += 1
            for sender, receiver in (sides[0], sides[1]), (sides[1], sides[0]):
                totals["messages received and checked"] += receiver.received
                totals["bytes received and checked"] += receiver.bytes
                totals["calls cancelled"] += receiver.cancels
                if cause and sender.sent > receiver.received:
                    totals[f"messages lost to {cause}"] += sender.sent - receiver.received
                if problem := self.judge(sender, receiver, cause):
                    problems.append(f"{problem}: {report(path)}")
        return totals, problems

    def judge(self, sender, receiver, cause):
        if receiver.pid and not receiver.ending and receiver.pid not in self.killed:
            return "it never ended"
        if cause is None and receiver.ending != b"Closed":
            return "it was lost for no reason"
        if cause is None and receiver.received != sender.sent:
            return "a clean close did not deliver exactly what was sent"
        if receiver.received > sender.sent + 1:  # one may have left as the connection broke
            return "more arrived than was sent"
        if receiver.ending and not receiver.aborted and receiver.received < sender.flushed:
            return "a message was lost after a flush"
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--outer-network", help=argparse.SUPPRESS)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        index, seed, folder = arguments.worker
        return Worker(int(index), seed, folder).main()
    network = os.readlink("/proc/self/ns/net")
    if not GUEST and arguments.outer_network in (None, network):
        again = [sys.executable, __file__, *sys.argv[1:], "--outer-network", network]
        os.execvp("unshare", ["unshare", "-rn", *again])
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    setting = long_packet_queue() if GUEST else contextlib.nullcontext()
    with setting, tempfile.TemporaryDirectory() as folder:
        supervisor = Supervisor(arguments.seed, folder)
        try:
            supervisor.run(arguments.seconds)
        finally:
            for worker in supervisor.workers:
                worker.kill()
        totals, problems = supervisor.audit()
    print(f"seed {arguments.seed}, {supervisor.seconds:.0f} s, faults: {dict(supervisor.faults)}")
    for name, count in sorted(totals.items()):
        print(f"{count:>16,} {name}")
    print(*problems, f"{len(problems)} problems", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
