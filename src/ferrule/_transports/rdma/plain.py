"""A connection to a foreign program: bare sends, reads and writes on one queue pair.

It runs on the service thread. The device touches only private copies of what is sent, received,
read or written, so a cancelled call has nothing to wait for.
"""

import contextlib
import mmap
from collections import deque
from typing import NamedTuple

from ferrule._base.errors import (
    AccessDenied,
    Closed,
    Error,
    MessageTooLarge,
    PeerLost,
    ProtocolError,
    fresh_copy,
)
from ferrule._base.operation import Operation
from ferrule._base.options import Buffer
from ferrule._runtime.queues import Queue
from ferrule._runtime.reactor import READABLE, Timer, log
from ferrule._runtime.tasks import Task
from ferrule._transports.rdma import sysfs, verbs
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.rdmacm import Cause
from ferrule._transports.rdma.receives import SENT, Drain, Receives

SEND_DEPTH = 16
_SLOT_SIZE = 1024  # anything larger is registered for as long as it is in flight
_PIECE_SIZE = 512 << 10  # of a read or a write
_MESSAGE_OVERHEAD = 128
_FLUSH_PATIENCE = 1.0

# Statuses of a completion.
_LOCAL_LENGTH, _LOCAL_OPERATION, _FLUSHED, _REMOTE_ACCESS = 1, 2, 5, 10


class Work(NamedTuple):
    task: Task[None]
    opcode: int
    data: memoryview
    address: int = 0
    key: int = 0
    last: bool = True  # of its task's pieces


class Posted(NamedTuple):
    work: Work
    memory: verbs.Memory | None  # None if it went through a slot
    offset: int


class PlainConnection:
    """Without `receives` it has no queue pair, and only the handshake is spoken."""

    def __init__(self, endpoint: Endpoint, receives: Receives | None, max_buffered: int) -> None:
        self.endpoint, self.reactor = endpoint, endpoint.reactor
        self.error: OSError | None = None  # why calls are refused
        self.messages: Queue[bytearray] = Queue(self.reactor, self._taken)
        self._receives, self._max_buffered = receives, max_buffered
        self._sizes: deque[int] = deque()
        self._buffered = 0
        self._unposted: list[int] = []
        self._waiting: deque[Work] = deque()
        self._posted: deque[Posted] = deque()
        self._next_slot = 0
        self._regions: set[verbs.Memory] = set()
        self._closers: list[Task[None]] = []
        self._flush_timer: Timer | None = None
        self._ended = False
        self._fences_reads = False
        self._pair: verbs.QueuePair | None = None
        if receives is not None:
            self._make_pair(endpoint.hold(receives))

    def _make_pair(self, receives: Receives) -> None:
        endpoint, domain = self.endpoint, receives.domain
        self._sink_access = verbs.LOCAL_WRITE | (verbs.REMOTE_WRITE if endpoint.device.iwarp else 0)
        # Soft-RoCE can call a read a success as it gives up on it, and fails only what follows.
        self._fences_reads = sysfs.is_software(endpoint.device.name) and not endpoint.device.iwarp
        self._slots = mmap.mmap(-1, SEND_DEPTH * _SLOT_SIZE)
        self._slot_memory = endpoint.hold(verbs.Memory(domain, self._slots, self._sink_access))
        self._pair = pair = verbs.QueuePair(
            domain, SEND_DEPTH, receives.depth, shared=receives.queue
        )
        if receives.queue is None:
            endpoint.hold(pair)
        else:
            monitor = endpoint.manager.monitor(endpoint.device.name)
            endpoint.hold(Drain(self.reactor, monitor, pair, receives))
        endpoint.attach(pair)
        if receives.queue is None:
            for slot in range(receives.depth):
                receives.post(slot, pair)

    def start(self) -> "PlainConnection":
        """Once the endpoint is connected. From then on this closes the endpoint."""
        self.reactor.resources.add(self)
        if self._pair is not None:
            self.reactor.watch(self._pair.fd, READABLE, self._serve)
            self._serve()
        self.endpoint.when_ended(self._peer_left)
        return self

    # What the application asks for

    def send(self, task: Task[None], data: bytearray) -> None:
        if len(data) > self.endpoint.max_transfer:
            limit = self.endpoint.max_transfer
            task.fail(MessageTooLarge(f"message has {len(data)} bytes; the device sends {limit}"))
        else:
            self._enqueue(task, [Work(task, verbs.SEND, memoryview(data))])

    def access(
        self, task: Task[None], data: bytearray, address: int, key: int, writing: bool
    ) -> None:
        opcode, view = verbs.WRITE if writing else verbs.READ, memoryview(data)
        step = min(_PIECE_SIZE, self.endpoint.max_transfer)
        pieces = [
            Work(task, opcode, view[at : at + step], address + at, key, last=False)
            for at in range(0, len(view), step)
        ]
        if pieces and not writing and self._fences_reads:
            pieces.append(Work(task, opcode, memoryview(bytearray(1)), address, key))
        elif pieces:
            pieces[-1] = pieces[-1]._replace(last=True)
        self._enqueue(task, pieces)

    def register(self, buffer: Buffer, writable: bool) -> verbs.Memory:
        self._check_usable()
        assert self._receives is not None
        access = verbs.REMOTE_READ | (verbs.LOCAL_WRITE | verbs.REMOTE_WRITE if writable else 0)
        memory = verbs.Memory(self._receives.domain, buffer, access)
        self._regions.add(memory)
        return memory

    def deregister(self, memory: verbs.Memory) -> None:
        self._regions.discard(memory)
        memory.close()

    def close(self, task: Task[None]) -> None:
        if self._ended:
            task.complete(None)
            return
        self._closers.append(task)
        task.on_cancel = self.abort
        self.error = self.error or Closed(f"the connection to {self._peer} is closed")
        self._pump()
        if task.finished:  # perhaps cancelled before it came here
            self.abort()

    def abort(self) -> None:
        self._end(Closed(f"the connection to {self._peer} was aborted by this side"))

    def shutdown(self) -> Operation[None]:
        task: Task[None] = Task(self.reactor, "closing")
        self.close(task)
        return task

    def disown(self) -> None:
        """The manager sees to the descriptors."""

    # Sending

    @property
    def _peer(self) -> object:
        return self.endpoint.peer_address

    def _check_usable(self) -> None:
        if self.error:
            raise fresh_copy(self.error)
        if self._pair is None:
            raise Error(f"the connection to {self._peer} has no queue pair, as qp_num was given")

    def _enqueue(self, task: Task[None], pieces: list[Work]) -> None:
        try:
            self._check_usable()
        except OSError as error:
            task.fail(error.with_traceback(None))
            return
        if not pieces:
            task.complete(None)
        self._waiting.extend(pieces)
        self._pump()

    def _pump(self) -> None:
        while self._waiting and len(self._posted) < SEND_DEPTH and not self._flush_timer:
            large = len(self._waiting[0].data) > _SLOT_SIZE
            if large and sum(posted.memory is not None for posted in self._posted) >= 2:
                break  # which bounds the locked memory
            work = self._waiting.popleft()
            if not work.task.finished:
                self._post(work, large)
        if self._closers and not self._waiting and not self._posted:
            assert self.error is not None
            self._end(self.error, clean=True)

    def _post(self, work: Work, large: bool) -> None:
        assert self._pair is not None
        memory, offset, size = None, 0, len(work.data)
        if large:
            try:
                access = self._sink_access if work.opcode == verbs.READ else 0
                memory = verbs.Memory(self._pair.domain, work.data, access)
            except OSError as error:
                work.task.fail(error.with_traceback(None))
                return
        # A send returns as it is posted, so that one which was cancelled is never seen.
        if work.opcode == verbs.SEND and not work.task.succeed(None):
            if memory:
                memory.close()
            return
        if not large:
            offset = self._next_slot * _SLOT_SIZE
            self._next_slot = (self._next_slot + 1) % SEND_DEPTH
            self._slots[offset : offset + size] = work.data
        self._posted.append(Posted(work, memory, offset))
        try:
            source = memory or self._slot_memory
            self._pair.post(SENT, work.opcode, source, offset, size, work.address, work.key)
        except OSError:
            self._flushed()

    # Completions

    def _serve(self) -> None:
        assert self._pair is not None
        self._pair.drain()
        self._pair.arm()
        if error := self._reap():
            self._end(error)
        else:
            self._repost()
            self._pump()

    def _reap(self) -> OSError | None:
        failure = None
        for ticket, status, length in self._pair.poll() if self._pair else ():
            if ticket != SENT:
                self._unposted.append(ticket)
            if status == _FLUSHED:
                self._flushed()
            elif status:
                failure = failure or self._explain(status, ticket != SENT)
            elif ticket == SENT:
                self._finish(self._posted.popleft())
            else:
                self._deliver(ticket, length)
        return failure

    def _finish(self, posted: Posted) -> None:
        work, memory, offset = posted
        if memory:
            memory.close()
        elif work.opcode == verbs.READ:
            work.data[:] = self._slots[offset : offset + len(work.data)]
        if work.last:
            work.task.succeed(None)

    def _deliver(self, slot: int, length: int) -> None:
        assert self._receives is not None
        self._sizes.append(length + _MESSAGE_OVERHEAD)
        self._buffered += length + _MESSAGE_OVERHEAD
        self.messages.put(self._receives.copy(slot, length))

    def _taken(self) -> None:
        # A message that is given back is taken twice, but charged once.
        while len(self._sizes) > len(self.messages.items):
            self._buffered -= self._sizes.popleft()
        if not self._ended and self._unposted:
            self._repost()

    def _repost(self) -> None:
        """Holding slots back makes the peer wait, except on iWARP, where it must not overrun."""
        assert self._receives is not None and self._pair is not None
        while self._unposted and self._buffered <= self._max_buffered and not self._flush_timer:
            try:
                self._receives.post(self._unposted[-1], self._receives.queue or self._pair)
            except OSError:
                self._flushed()
            else:
                self._unposted.pop()

    # The end

    def _explain(self, status: int, receiving: bool) -> OSError:
        assert self._receives is not None
        if receiving and status in (_LOCAL_LENGTH, _LOCAL_OPERATION):  # as Soft-RoCE has it
            return ProtocolError(
                f"{self._peer} sent a message of more than {self._receives.size} bytes, which "
                "ended the connection; raise max_message_size"
            )
        if status == _REMOTE_ACCESS:
            return AccessDenied(
                f"{self._peer} refused the address or key, which ended the connection"
            )
        return PeerLost(f"lost the connection to {self._peer}: {verbs.status_text(status)}")

    def _flushed(self) -> None:
        """The queue pair has stopped. If the peer disconnected, that news is on its way."""
        if not self._flush_timer and not self._ended:
            error = PeerLost(f"the queue pair to {self._peer} failed, as a refused access makes it")
            self._flush_timer = self.reactor.call_later(_FLUSH_PATIENCE, lambda: self._end(error))

    def _peer_left(self) -> None:
        if error := self._reap():
            self._end(error)
        elif self.endpoint.machine.cause is Cause.DISCONNECTED:
            # Its disconnect may overtake its acknowledgements, so only unposted work is a loss.
            unsent = any(not work.task.finished for work in self._waiting)
            self._end(Closed(f"{self._peer} disconnected"), clean=not unsent)
        else:
            assert self.endpoint.error is not None
            self._end(self.endpoint.error)

    def _end(self, error: OSError, *, clean: bool = False) -> None:
        if self._ended:
            return
        self._ended, self.error = True, self.error or error
        log.debug("%s: %s", self._peer, error)
        self.reactor.resources.discard(self)
        if self._flush_timer:
            self._flush_timer.cancel()
        self.endpoint.disconnect()
        if self._pair is not None:
            self.reactor.unwatch(self._pair.fd)
            self._pair.halt()
            self._reap()
            self._return_shared_slots()
        for memory in [*self._regions, *(posted.memory for posted in self._posted)]:
            if memory:
                memory.close()
        self.endpoint.close()
        for work in [*(posted.work for posted in self._posted), *self._waiting]:
            work.task.fail(error)
        self._posted.clear()
        self._waiting.clear()
        self.messages.end(self.error)
        for closer in self._closers:
            if clean:
                closer.complete(None)
            else:
                closer.fail(error)

    def _lasting_queue(self) -> verbs.QueuePair | verbs.SharedQueue | None:
        """Where receives go that have to outlast the connection."""
        return self._receives.queue if self._receives else None

    def _return_shared_slots(self) -> None:
        if self._receives and (queue := self._lasting_queue()):
            with contextlib.suppress(OSError):  # the device has gone
                while self._unposted:
                    self._receives.post(self._unposted.pop(), queue)
