"""A messenger's sending half: numbers each message and repeats it until it has a receipt."""

import contextlib
import functools
import os
from collections import OrderedDict

from ferrule._base.address import Address
from ferrule._base.errors import PeerLost, Rejected
from ferrule._runtime.reactor import Reactor, log
from ferrule._runtime.tasks import outcome, sleep
from ferrule._transports.rdma import sidr, starting
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.rdmacm import Cause, PortSpace, State
from ferrule.sidr._pacing import Countdown, Pacer
from ferrule.sidr._protocol import MAX_STREAMS, Message, MessageHeader, Receipt, Retries, Stream

_RESOLUTIONS = 3  # each is itself several tries, and takes seconds to fail


class _Unresolved(PeerLost):
    """A try did not leave, since the way to its peer was not found."""


class Sender:
    def __init__(self, reactor: Reactor, local: Address, retries: Retries) -> None:
        self._reactor, self._retries = reactor, retries
        self._source = None if local.host in ("0.0.0.0", "::") else Address(local.host, 0)
        self._streams: OrderedDict[Address, tuple[Stream, Pacer]] = OrderedDict()

    async def send(self, address: Address, id: int, payload: bytes) -> None:
        stream, pacer = self._way_to(address)
        sequence = stream.begin()
        lifetime = self._retries.lifetime
        try:
            message = Message(id, payload, stream.name, sequence, stream.floor, lifetime)
            receipt = await self._repeat(address, pacer, message.pack())
        finally:
            stream.end(sequence)
        if receipt is Receipt.NO_HANDLER:
            raise Rejected(f"{address} dropped a message, since it has no handler for id {id}")
        if receipt is Receipt.CLOSED:
            raise PeerLost(f"{address} closed before it had handled a message with id {id}")

    def _way_to(self, address: Address) -> tuple[Stream, Pacer]:
        stream, pacer = self._streams.pop(address, None) or (None, Pacer(self._reactor))
        if stream is None or stream.exhausted:
            stream = Stream(os.urandom(8))
        self._streams[address] = stream, pacer
        if len(self._streams) > MAX_STREAMS:
            self._streams.popitem(last=False)
        return stream, pacer

    async def _repeat(self, address: Address, pacer: Pacer, data: bytes) -> Receipt:
        """Only tries in a row without a sign of life count against the limit."""
        tries = failures = unresolved = 0
        while True:
            wait, tries = self._retries.wait(tries), tries + 1
            try:
                with contextlib.closing(await outcome(pacer.take(repeat=tries > 1))):
                    receipt = await self._try(address, data, wait)
            except _Unresolved as error:
                trouble, pause, unresolved = str(error), wait, unresolved + 1
            except PeerLost as error:
                trouble, pause = str(error), wait
            else:
                if receipt is Receipt.BUSY:
                    # After a silence, the next try is one that it keeps until it can answer.
                    await sleep(0 if failures else wait)
                    failures = unresolved = 0
                    continue
                if receipt is not None:
                    return receipt
                trouble, pause = f"no receipt came within {wait:g} s", 0
            failures += 1
            log.debug("%s: try %d of a message failed: %s", address, tries, trouble)
            if failures > self._retries.limit or unresolved == _RESOLUTIONS:
                raise PeerLost(
                    f"gave up a message to {address} at try {tries}, "
                    f"so it may not have been handled: {trouble}"
                )
            if pause:
                await sleep(pause)

    async def _try(self, address: Address, data: bytes, wait: float) -> Receipt | None:
        """Returns None if `wait` seconds pass between sending and the receipt."""
        resolved = False

        async def ask(endpoint: Endpoint) -> Receipt | None:
            nonlocal resolved
            resolved = True
            with contextlib.closing(endpoint):
                return await self._ask(endpoint, address, data, wait)

        new = functools.partial(Endpoint, self._reactor, MessageHeader(), PortSpace.UDP, None)
        try:
            return await starting.reach(self._reactor, address, self._source, new, ask)
        except PeerLost as error:
            if resolved:
                raise
            raise _Unresolved(*error.args) from None

    async def _ask(
        self, endpoint: Endpoint, address: Address, data: bytes, wait: float
    ) -> Receipt | None:
        expired = False

        def expire() -> None:
            nonlocal expired
            if expired := endpoint.machine.state is State.CONNECTING:
                endpoint.end(Cause.UNREACHABLE)

        try:
            with contextlib.closing(Countdown(self._reactor, wait, expire)):
                return Receipt.unpack(await sidr.ask(endpoint, data), address)
        except PeerLost:
            if expired:
                return None
            raise
