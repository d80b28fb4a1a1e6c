"""Messages between two members."""

import functools
import threading
from typing import Any

from ferrule._base import tensors
from ferrule._base.operation import Operation, cancelled_error
from ferrule._base.options import Buffer
from ferrule._connect.groups.mesh import Mesh
from ferrule._progress.channel import Channel
from ferrule._progress.receives import Form, start_probe, start_receive


class _Posted:
    _operation: Operation[Any]


def start_receive_into(channel: Channel, buffer: Buffer, tag: int) -> Operation[int]:
    posted = _Posted()
    try:
        start_receive(posted, channel, tag, Form.INTO, buffer)
    except ValueError:
        if not tensors.is_array(buffer):
            raise
        start_receive(posted, channel, tag, Form.PLANNED, functools.partial(_plan, buffer))
    return posted._operation


def _plan(array: Any, _head: bytes, _sizes: list[int]) -> tuple[list[Any], Any]:
    """For one that is strided, which a message has to fill."""

    def finish() -> int:
        tensors.note_written(array)
        return int(array.nbytes)

    return [array], finish


class AnyReceiving(Operation[tuple[int, int]]):
    """Probes every connection, and receives from the first that has a message."""

    def __init__(self, mesh: Mesh, buffer: Buffer, tag: int) -> None:
        if mesh.size == 1:
            raise ValueError("this group has no other member to receive from")
        self._mesh, self._buffer, self._tag = mesh, buffer, tag
        self._peers = dict(mesh.channels)
        self._probes: dict[int, Operation[Any]] = {}
        self._receive: Operation[int] | None = None
        self.rank = -1  # that it receives from, or else the last whose connection has ended
        self._lock = threading.RLock()
        self._advance()
        if self.error is not None and not isinstance(self.error, OSError):
            raise self.error

    def describe(self) -> str:
        return f"waiting for a message with tag {self._tag} from any member"

    def cancel(self) -> bool:
        with self._lock:
            if self.finished or (self._receive is not None and not self._receive.cancel()):
                self._advance()
                return False
            self._stop_probing()
            self._buffer = None
            return self.fail(cancelled_error())

    def drop(self) -> None:
        self.cancel()

    def done(self) -> bool:
        self._advance()
        return self.finished

    def _advance(self) -> None:
        with self._lock:
            if self.finished:
                return
            try:
                if self._receive is None:
                    self._look()
                if self._receive is not None and self._receive.finished:
                    self.succeed((self.rank, self._receive.result()))
            except Exception as error:
                self._stop_probing()
                self.fail(error.with_traceback(None))
            if self.finished:
                self._buffer = None

    def _look(self) -> None:
        """What an earlier probe found may have gone to another receive, so it probes again."""
        for rank, channel in list(self._peers.items()):
            if rank in self._probes and not self._probes[rank].finished:
                continue
            try:
                probe = self._probes[rank] = start_probe(channel, self._tag)
                if not probe.finished:
                    self._follow(probe)
                    continue
                probe.result()
            except OSError:
                self.rank = rank
                del self._peers[rank]
                if not self._peers:
                    raise
                continue
            self._stop_probing()
            self.rank, self._receive = rank, start_receive_into(channel, self._buffer, self._tag)
            self._follow(self._receive)
            return

    def _follow(self, operation: Operation[Any]) -> None:
        operation.add_callback(functools.partial(self._mesh.reactor.defer, self._advance))

    def _stop_probing(self) -> None:
        while self._probes:
            self._probes.popitem()[1].cancel()
