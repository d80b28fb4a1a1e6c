"""An endpoint's sends, flushes and close, in the order that the application made them."""

import enum
from collections import deque
from typing import Protocol, TypeAlias

from ferrule._base.errors import Closed, Error, MessageTooLarge, ProtocolError, fresh_copy
from ferrule._base.options import Buffer
from ferrule._runtime.handlers import Handlers, check_id
from ferrule._runtime.reactor import Reactor, Timer, log
from ferrule._runtime.tasks import Task
from ferrule.compat.ucx import _frames as frames
from ferrule.compat.ucx._matching import Endpoint, Matcher, Wire
from ferrule.compat.ucx._stream import Stream

QUEUED_SENDS = 128  # a send waits once this many are ahead of it
STREAM_BACKLOG = 1 << 20
_SERIALS = 1 << 32
_FIRST_LOOK, _SLOWEST_LOOK = 0.001, 0.05


class _Step(enum.Enum):
    FLUSH = enum.auto()
    CLOSE = enum.auto()


_Entry: TypeAlias = tuple[bytes | _Step, Task[None] | None]


class SenderHub(Protocol):
    """What a sender needs of its interface."""

    reactor: Reactor
    handlers: Handlers
    matcher: Matcher
    senders: set["Sender"]

    def stream_of(self, sender: "Sender") -> Stream: ...

    def regulate(self, wire: Wire | None) -> None: ...

    def pair(self, sender: "Sender", device: Buffer, endpoint: Buffer, /) -> Task[None]: ...


class Sender(Endpoint):
    """Methods that return a task are for any thread. The rest are for the service thread."""

    def __init__(self, hub: SenderHub) -> None:
        super().__init__()
        self.hub = hub
        self.error: OSError | None = None  # what any further call raises
        self.connecting: Task[Sender] | None = None
        self.paired = False
        self.handler_wait: Task[None] | None = None
        self._outbox: deque[_Entry] = deque()
        self._pump_due = False
        self._stream: Stream | None = None
        self._last_message_end = 0  # as a position in the stream
        self._needs_flush = False
        self._flushes_sent = self._flushes_answered = 0
        self._flushing: deque[tuple[int, Task[None]]] = deque()  # and how many answers each needs
        self._look: Timer | None = None
        self._look_delay = _FIRST_LOOK
        self._untold_loss: OSError | None = None

    @property
    def peer(self) -> object:
        return self.pair[0] if self.pair else "an unconnected endpoint"

    def send(self, id: int, data: Buffer) -> Task[None] | None:
        """Copies the message. Returns a task only if there is no room for it yet."""
        id, view = check_id(id), memoryview(data)
        if view.nbytes > frames.MAX_MESSAGE:
            raise MessageTooLarge(
                f"the message has {view.nbytes} bytes but UCX takes at most "
                f"{frames.MAX_MESSAGE}; send it in pieces"
            )
        return self._send(frames.pack(frames.Message(id, view.tobytes())))

    def keepalive(self) -> Task[None] | None:
        return self._send(frames.pack(frames.Keepalive()))

    def flush(self) -> Task[None]:
        self._check_usable()
        task = self._new_task(f"flushing to {self.peer}")
        self._queue(_Step.FLUSH, task)
        return task

    def close(self) -> Task[None]:
        task = self._new_task(f"delivering what was sent to {self.peer}; the endpoint was aborted")
        task.on_cancel = self.abort_now
        self.error = self.error or self._closed_error()
        self._queue(_Step.CLOSE, task)
        return task

    def _send(self, frame: bytes) -> Task[None] | None:
        self._check_usable()
        task = None
        if len(self._outbox) >= QUEUED_SENDS:
            task = self._new_task(f"waiting for room to send to {self.peer}")
            task.on_cancel = self._drop_cancelled
        self._queue(frame, task)
        return task

    def _check_usable(self) -> None:
        self.hub.reactor.check_not_forked()
        if self.error is not None:
            self._untold_loss = None
            raise fresh_copy(self.error)

    def _new_task(self, step: str) -> Task[None]:
        task: Task[None] = Task(self.hub.reactor, step)
        if self.hub.handlers.called_from_handler:
            self.handler_wait = task
        return task

    def _queue(self, item: bytes | _Step, task: Task[None] | None) -> None:
        self._outbox.append((item, task))
        if task is not None or not self._pump_due:
            try:
                self._pump_due = True
            finally:  # Ctrl-C must not leave the flag set with no call on its way
                self.hub.reactor.call_soon(self.pump)

    def _closed_error(self) -> Closed:
        return Closed(f"the endpoint to {self.peer} is closed")

    def _drop_cancelled(self) -> None:
        for entry in self._outbox.copy():
            if entry[1] is not None and entry[1].finished:
                self._outbox.remove(entry)

    def pump(self) -> None:
        self._pump_due = False
        if self.ended:
            self._fail_waiters()
            return
        if self.connected and self._stream is None:
            self._stream = self.hub.stream_of(self)
        while self._outbox and self._advance(*self._outbox[0]):
            self._outbox.popleft()
        if self.ended:
            self._finish()
        elif self.handler_wait is not None:
            self.hub.regulate(self.wire)

    def _advance(self, item: bytes | _Step, task: Task[None] | None) -> bool:
        """Returns false if the entry has to wait."""
        stream = self._stream
        if self.ended:
            return False
        if task is not None and task.finished:
            return True
        if item is _Step.CLOSE:
            assert task is not None
            return self._close_when_delivered(task)
        if stream is None or stream.backlog >= STREAM_BACKLOG:
            return False
        if item is _Step.FLUSH:
            assert task is not None
            self._start_flush(stream, task)
        elif task is None or task.succeed(None):
            stream.write(item)
            if frames.is_message(item):
                self._last_message_end = stream.written
                self._needs_flush = True
        return True

    def _start_flush(self, stream: Stream, task: Task[None]) -> None:
        if self._needs_flush:
            stream.write(frames.pack(frames.Flush(self._flushes_sent % _SERIALS)))
            self._flushes_sent += 1
            self._needs_flush = False
        if self._flushes_answered == self._flushes_sent:
            task.complete(None)
        else:
            while self._flushing and self._flushing[-1][1].finished:  # it timed out
                self._flushing.pop()
            self._flushing.append((self._flushes_sent, task))

    def flushed(self, serial: int) -> None:
        step = (serial + 1 - self._flushes_answered) % _SERIALS
        if step > self._flushes_sent - self._flushes_answered:
            raise ProtocolError(f"it acknowledged the flush {serial}, which is not under way")
        self._flushes_answered += step
        while self._flushing and self._flushing[0][0] <= self._flushes_answered:
            self._flushing.popleft()[1].complete(None)

    def _delivered(self) -> bool:
        return self._stream is None or self._stream.acknowledged() >= self._last_message_end

    def _close_when_delivered(self, task: Task[None]) -> bool:
        if self._delivered() and all(flush.finished for _, flush in self._flushing):
            self.hub.matcher.close(self)
            self.hub.reactor.call_soon(task.complete, None)  # after the last write
            return True
        # The kernel has no event for "all acknowledged".
        if self._look is not None:
            self._look.cancel()
        self._look = self.hub.reactor.call_later(self._look_delay, self.pump)
        self._look_delay = min(2 * self._look_delay, _SLOWEST_LOOK)
        return False

    def handler_is_waiting(self) -> bool:
        if self.handler_wait is not None and self.handler_wait.finished:
            self.handler_wait = None
        return self.handler_wait is not None

    def give_up_handler_wait(self) -> None:
        """Reading stops until the handler returns, so it must not wait for an answer."""
        task = self.handler_wait
        if task and (not self.connected or any(task is flush for _, flush in self._flushing)):
            task.fail(
                Error(
                    f"the answer from {self.peer} is behind more messages than can be held "
                    "while this handler waits for it; wait outside the handler"
                )
            )

    def abort_now(self) -> None:
        self._untold_loss = None
        if not self.ended:
            self.error = self.error or self._closed_error()
            self.hub.matcher.abort(self)
            self._finish()

    def failed(self, error: OSError) -> None:
        unsent = [item for item, task in self._outbox.copy() if task is None]
        if (
            any(isinstance(item, bytes) and frames.is_message(item) for item in unsent)
            or not self._delivered()
        ):
            log.warning("%s; messages to it were not delivered", error)
            self._untold_loss = error
        self.error = error
        self._finish()

    def _finish(self) -> None:
        self.hub.senders.discard(self)
        if self._look is not None:
            self._look.cancel()
        self._fail_waiters()

    def _fail_waiters(self) -> None:
        assert self.error is not None
        if self.connecting is not None:
            self.connecting.fail(self.error)
        while self._flushing:
            self._tell(self._flushing.popleft()[1])
        while self._outbox:
            item, task = self._outbox.popleft()
            if task is not None and item is _Step.CLOSE and self._untold_loss is None:
                task.complete(None)
            elif task is not None:
                self._tell(task)

    def _tell(self, task: Task[None]) -> None:
        assert self.error is not None
        if task.fail(self.error):
            self._untold_loss = None
