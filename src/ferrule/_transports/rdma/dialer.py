"""Makes a connection's rails when either side first has a use for them, and again when one breaks.

The two service threads agree by notes on the connection's stream. The server always listens, so a
rail passes wherever the connection did:

    WANT count                         from the client
    OFFER index, two tokens, place     from the server, which keeps offering what is wanted
    DECLINE index, why                 from the client; with no text, it has no adapter left
"""

import contextlib
import os
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from ferrule._base import registry
from ferrule._base.address import Address
from ferrule._base.errors import TransportUnavailable, printable
from ferrule._base.operation import Operation
from ferrule._base.options import Options
from ferrule._runtime.reactor import log
from ferrule._runtime.tasks import Job, outcome, sleep
from ferrule._transports.opening import TOKEN_SIZE
from ferrule._transports.rdma import pairing, sysfs, verbs
from ferrule._transports.rdma.adapters import Adapter, Adapters, source_for
from ferrule._transports.rdma.bundle import MAX_NOTE, RAILS, Bundle
from ferrule._transports.rdma.domains import Domains
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule._transports.rdma.invitations import Invitation, Place, follow
from ferrule._transports.rdma.queue import RAIL_DEPTH
from ferrule._transports.rdma.rail import Rail
from ferrule._transports.rdma.stream import RdmaStream

WANT, OFFER, DECLINE = 1, 2, 3

AMPLE_SCRATCH, FRUGAL_SCRATCH = 512 << 10, 64 << 10
PEER_TIMEOUT = 5.0  # at most: giving up on a rail loses nothing
REDIAL_DELAY, FIRST_RETRY, LAST_RETRY = 0.01, 1.0, 300.0
# While memory is registered, a process with no more connections than this has a rail ready on each.
FEW_CONNECTIONS = 32


class Pace(NamedTuple):
    work_size: int  # of one read or write
    chain_size: int  # for each completion
    in_flight: int
    fences_reads: bool


ON_ADAPTER = Pace(1 << 20, 1 << 20, 8 << 20, fences_reads=False)
# Soft-RoCE starts a read when at most 128 packets are due, and answers it in one burst, which can
# overrun the network's queues. So reads are short, and many are posted together to spare wake-ups.
IN_SOFTWARE = Pace(64 << 10, 512 << 10, 1 << 20, fences_reads=True)


class _NoAdapterLeft(Exception):
    pass


class _Live(NamedTuple):
    rail: Rail
    endpoint: Endpoint
    dropped: Operation[None]


class Dialer:
    """Everything but `stats` is for the service thread."""

    stream: Bundle

    def __init__(self, endpoint: Endpoint, options: Options, *, client: bool) -> None:
        self._endpoint, self._options, self._client = endpoint, options, client
        self._reactor, self._device = endpoint.reactor, endpoint.device.name
        self._adapter_names: list[str] = []
        self._software = sysfs.is_software(self._device)
        self._watchers = self._reactor.service(Domains).on_register
        self._wanted = 0
        self._closed = False
        self._jobs: dict[int, Job[None]] = {}
        self._devices = {0: self._device}  # for each index
        self._invitations: dict[int, Invitation[_Live]] = {}
        self._live: list[_Live] = []  # that the engine has been given
        self._problems: dict[int, str] = {}

    def serve(self) -> None:
        if self._closed:
            return
        for live in [live for live in self._live if live.rail.dropped]:
            self._live.remove(live)
            if all(other.rail.index != live.rail.index for other in self._live):
                self._note_problem(live.rail.index, f"it broke: {live.rail.stream.ended}")
            live.endpoint.close()
            live.dropped.succeed(None)
        self._note_adapters()
        for note in self.stream.take_notes():
            self._on_note(note)
        self._watchers.add(self._on_register)
        self._on_register()
        self._want(self.stream.wanted_rails)

    def stats(self) -> dict[str, Any]:
        problems = self._problems.copy()
        return {
            "adapters": self._adapter_names,
            "slow_path": problems[min(problems)] if problems else None,
        }

    def close(self) -> None:
        """After the engine has let go of the stream."""
        self._closed, self._adapter_names = True, []
        self._watchers.discard(self._on_register)
        while self._jobs:
            self._jobs.popitem()[1].cancel()
        while self._live:
            self._live.pop().endpoint.close()
        self._endpoint.close()
        del self.stream

    def _on_register(self) -> None:
        if not registry.is_empty() and len(self._watchers) <= FEW_CONNECTIONS:
            self._want(1)

    def _want(self, count: int) -> None:
        before, self._wanted = self._wanted, max(self._wanted, min(count, RAILS))
        if self._client and self._wanted > before:
            self.stream.send_note(bytes([WANT, self._wanted]))
        elif not self._client:
            for index in range(before, self._wanted):
                self._start(index, self._keep_offering(index))

    def _on_note(self, note: bytes) -> None:
        """One that makes no sense is ignored: transfers need no rail."""
        kind, number, rest = note[0], note[1] if len(note) > 1 else RAILS + 1, note[2:]
        if self._client:
            if kind == OFFER and number < RAILS:
                self._start(number, self._follow(number, rest))
        elif kind == WANT:
            self._want(number)
        elif kind == DECLINE and (invitation := self._invitations.get(number)):
            refusal = TransportUnavailable(f"at the peer: {printable(rest)}")
            invitation.give_up(refusal if rest or not number else _NoAdapterLeft())

    def _start(self, index: int, coroutine: Coroutine[Any, None, None]) -> None:
        if index in self._jobs:
            self._jobs[index].cancel()
        self._jobs[index] = Job(self._reactor, "dialing a rail")
        self._jobs[index].start_now(coroutine)

    # The server's side

    async def _keep_offering(self, index: int) -> None:
        delay = FIRST_RETRY
        while True:
            try:
                dropped = self._hand_over(await self._offer(index))
            except _NoAdapterLeft:
                return
            except OSError as error:
                self._note_problem(index, str(error))
                await sleep(delay)
                delay = min(2 * delay, LAST_RETRY)
            else:
                await outcome(dropped)
                await sleep(REDIAL_DELAY)
                delay = FIRST_RETRY

    async def _offer(self, index: int) -> _Live:
        host, tokens = self._endpoint.local_address.host, os.urandom(2 * TOKEN_SIZE)
        if index:
            if not (unused := self._unused_adapters(index)):
                raise _NoAdapterLeft
            host, self._devices[index] = unused[0]
        timeout = self._options.handshake_timeout

        async def accept(request: Endpoint) -> _Live:
            live = await self._prepare(index, request)
            await pairing.accept(request, live.rail.stream, tokens[TOKEN_SIZE:], timeout)
            return live

        invitation = Invitation(self._reactor, self._options, tokens[:TOKEN_SIZE], accept, _discard)
        self._invitations[index] = invitation
        try:
            with contextlib.closing(invitation):
                await invitation.listen(host, known=not index)
                self.stream.send_note(bytes([OFFER, index]) + tokens + invitation.details)
                return await outcome(invitation.stream, timeout)
        finally:
            del self._invitations[index]

    # The client's side

    async def _follow(self, index: int, offer: bytes) -> None:
        ours, theirs = offer[:TOKEN_SIZE], offer[TOKEN_SIZE : 2 * TOKEN_SIZE]

        async def connect(endpoint: Endpoint, check_token: Callable[[bytes], None]) -> _Live:
            live = await self._prepare(index, endpoint)
            timeout = self._options.handshake_timeout
            await pairing.connect(endpoint, live.rail.stream, ours, timeout, check_token)
            return live

        try:
            place = Place.unpack(offer[2 * TOKEN_SIZE :])
            there = Address(place.host or self._endpoint.peer_address.host, place.port)
            source = self._endpoint.local_address.host
            if index:
                if (adapter := source_for(there.host, self._unused_adapters(index))) is None:
                    self.stream.send_note(bytes([DECLINE, index]))
                    return
                source, self._devices[index] = adapter
            live = await follow(self._reactor, self._options, there, source, theirs, connect)
        except OSError as error:
            self._note_problem(index, str(error))
            self.stream.send_note((bytes([DECLINE, index]) + str(error).encode())[:MAX_NOTE])
        else:
            self._hand_over(live)

    # Both sides

    def _unused_adapters(self, index: int) -> list[Adapter]:
        used = {device for other, device in self._devices.items() if other != index}
        adapters = self._reactor.service(Adapters).usable(software=self._software)
        return [adapter for adapter in adapters if adapter.device not in used]

    async def _prepare(self, index: int, endpoint: Endpoint) -> _Live:
        lease = pairing.lease_for(endpoint)
        await outcome(lease.registrar.caught_up())
        limit, locked = lease.domain.lock_limit(), verbs.registered_bytes()
        if locked > limit // 2:  # the rest is kept for connections
            raise TransportUnavailable(
                f"the locked-memory limit is {limit} bytes, and connections hold {locked}; "
                "raise it with `ulimit -l`"
            )
        stream = pairing.prepare(
            RdmaStream,
            endpoint,
            lease,
            pairing.FRUGAL,
            scratch=AMPLE_SCRATCH if locked + AMPLE_SCRATCH <= limit // 4 else FRUGAL_SCRATCH,
            send_depth=RAIL_DEPTH,
            client=self._client,
            peer_timeout=min(self._options.peer_timeout, PEER_TIMEOUT),
            release=lambda: None,
        )
        pace = IN_SOFTWARE if sysfs.is_software(endpoint.device.name) else ON_ADAPTER
        pace = pace._replace(
            work_size=min(pace.work_size, endpoint.max_transfer),
            fences_reads=pace.fences_reads and not endpoint.device.iwarp,
        )
        return _Live(Rail(index, stream, lease.registrar.pins, pace), endpoint, Operation())

    def _hand_over(self, live: _Live) -> Operation[None]:
        self._live.append(live)
        self._problems.pop(live.rail.index, None)
        live.rail.stream.on_change = self.stream.report_change
        self.stream.add_rail(live.rail)
        self._note_adapters()
        return live.dropped

    def _note_adapters(self) -> None:
        by_index = {live.rail.index: live.endpoint.device_name or "" for live in self._live}
        self._adapter_names = [by_index[index] for index in sorted(by_index)]

    def _note_problem(self, index: int, reason: str) -> None:
        device = self._devices.get(index, "a further adapter")
        self._problems[index] = f"no zero-copy on {device} just now: {reason}"
        log.info("%s: %s", self._endpoint.peer_address, self._problems[index])


def _discard(live: _Live) -> None:
    live.endpoint.close()
