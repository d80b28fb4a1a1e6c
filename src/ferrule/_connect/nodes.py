"""A node's side of the service thread: it dials, answers, and lets the referee choose."""

import contextlib
import logging
import os
import time
from collections.abc import Callable
from typing import Any

from ferrule._base.address import Address, AddressLike, parse_address, parse_destination
from ferrule._base.errors import AuthenticationError, Closed, ProtocolError, blamed
from ferrule._base.options import OptionArguments, Options, check_count, options_for, parse_options
from ferrule._connect import opening
from ferrule._progress.channel import Channel
from ferrule._progress.receives import start_reserved_receive
from ferrule._progress.sends import start_reserved_send
from ferrule._protocol import nodes
from ferrule._protocol.nodes import Candidate, Note, Peer, Referee
from ferrule._runtime.listening import Listener, PendingRequest
from ferrule._runtime.queues import Queue
from ferrule._runtime.reactor import Timer, get_reactor, log
from ferrule._runtime.tasks import Job, Task, detached, outcome, when_finished

# A channel does not report its end, so we look: often while a spare depends on it.
_LOOK_SOON, _LOOK_LATER = 0.02, 1.0

# Short, since `Rejected` quotes only 80 characters.
_NOT_ITS_ID = "id does not match the certificate; use one, unchanged, in both ssl contexts"


class Member(Candidate):
    connection: Any = None  # what the application gets, once it is kept

    def __init__(self, channel: Channel, peer: Peer, dial: "_Dial | None") -> None:
        super().__init__(channel.opened.peer_address, peer, dialed=dial is not None)
        self.channel = channel
        self.dial = dial
        self.claims = 0  # calls that have returned it, or its place among the arrivals


class _Dial:
    """One attempt at an address, for all the calls that are waiting for it."""

    def __init__(self, address: Address, job: Job[None]) -> None:
        self.address, self.job = address, job
        self.waiters: list[Task[Member]] = []
        self.established = False

    def set_step(self, step: str) -> None:
        self.job.step = step
        for waiter in self.waiters:
            waiter.step = step


def start_node(
    address: AddressLike, backlog: int, given: OptionArguments, wrap: Callable[[Channel], object]
) -> Task["Peering"]:
    local = parse_address(address)
    options = parse_options(local, given, listens=True, dials=True)
    backlog = check_count("backlog", backlog)
    check_count("a node's max_message_size", options.max_message_size, nodes.NOTE_SIZE)
    reactor = get_reactor()

    async def start() -> Peering:
        node_id, salt = _draw_id(options)
        listener = await opening.open_listener(reactor, local, backlog, options)
        return Peering(listener, options, wrap, node_id, salt)

    return Job(reactor, f"binding {local}", undo=Peering.stop).start(start())


def _draw_id(options: Options) -> tuple[bytes, bytes]:
    """The id, and with `ssl` the salt that ties it to our certificate."""
    if options.ssl is None:
        return os.urandom(nodes.ID_SIZE), b""
    from ferrule._connect.certificates import shown_by

    assert options.ssl.server is not None
    salt = os.urandom(nodes.SALT_SIZE)
    return nodes.certified_id(salt, shown_by(options.ssl.server, options.server_hostname)), salt


class Peering:
    """Methods that return a task are for any thread. The rest are for the service thread."""

    def __init__(
        self,
        listener: Listener[Channel],
        options: Options,
        wrap: Callable[[Channel], object],
        node_id: bytes,
        salt: bytes,
    ) -> None:
        self.reactor, self.address = listener.reactor, listener.address
        self.closed = False
        self._listener, self._options, self._wrap = listener, options, wrap
        self._referee = Referee(node_id, self)
        self._hello = nodes.pack_hello(node_id, salt)
        self._dials: dict[Address, _Dial] = {}
        self._known: dict[Address, Peer] = {}
        self._undecided: set[Member] = set()
        self._kept: set[Member] = set()
        self._arrivals: Queue[Member] = Queue(self.reactor)
        self._look: Timer | None = None
        self._spawn(self._serve())

    def connect(self, address: AddressLike) -> Task[Member]:
        target = parse_destination(address)
        options = options_for(target, self._options)
        task = Task(self.reactor, f"connecting to {target}", undo=self._give_back)
        task.launch(self._connect, task, target, options)
        return task

    def accept(self) -> Task[Member]:
        return self._arrivals.get(f"waiting for a node at {self.address}", self._give_back)

    def close(self, failure: str | None) -> Task[None]:
        step = f"closing the node at {self.address}, so its connections were aborted"
        job: Job[None] = Job(self.reactor, step)
        self.reactor.call_soon(self._close, job, failure)
        return job

    def stop(self) -> None:
        """Stops dialing and answering. The application's connections are left to it."""
        self.closed = True
        error = Closed(f"the node at {self.address} is closed")
        self._listener.shutdown()
        self._arrivals.items.clear()
        self._arrivals.end(error)
        for dial in list(self._dials.values()):
            dial.job.cancel()
            self._fail(dial, error)
        for member in self._undecided:
            member.channel.close_unattended()
        self._kept.clear()
        self._referee.forget_all()
        if self._look is not None:
            self._look.cancel()

    def _close(self, job: Job[None], failure: str | None) -> None:
        closers = [member.channel.close(failure) for member in self._kept]
        self.stop()

        async def wait_for_all() -> None:
            errors = []
            for closer in closers:
                try:
                    await outcome(closer)
                except OSError as error:
                    errors.append(error)
            if errors:
                raise errors[0]

        when_finished(self.reactor, job, lambda: [closer.cancel() for closer in closers])
        if not job.finished:
            job.start(wait_for_all())

    def _spawn(self, coroutine: Any) -> None:
        job: Job[None] = Job(self.reactor, "")
        when_finished(self.reactor, job.start(coroutine), job.result)  # so that a bug is logged

    def _may_claim(self, hello: bytes, certificate: bytes | None) -> bool:
        """Any client learns an id, and the referee takes connections with one id for the same."""
        return self._options.ssl is None or nodes.is_certified(hello, certificate)

    # Answering.

    async def _serve(self) -> None:
        with contextlib.suppress(OSError):  # the listener has closed
            while True:
                self._spawn(self._answer(await outcome(self._listener.next_request())))

    async def _answer(self, request: PendingRequest[Channel]) -> None:
        node_id = nodes.parse_hello(request.private_data)
        if node_id is None:
            log.info("%s: rejected, since it is not a node", request.peer_address)
            request.reject(b"this is a node; dial it from a Node")
            return
        if not self._may_claim(request.private_data, request.peer_der):
            log.warning("%s: rejected, since its %s", request.peer_address, _NOT_ITS_ID)
            request.reject(f"your {_NOT_ITS_ID}".encode())
            return
        if node_id == self._referee.node_id and request.forwarded:
            # The node holds the secret, so it would pass for the one that it meant to reach.
            log.warning("%s: rejected, since it is our own call reflected", request.peer_address)
            request.reject(b"this node's own call was reflected back to it")
            return
        peer = self._referee.peer(node_id, dialed=False)
        if len(self._arrivals.items) >= self._listener.backlog and not self._referee.current(peer):
            log.warning("%s: rejected, since accept() is not called", request.peer_address)
            request.reject(b"this node's backlog is full")
            return
        try:
            await self._settle(Member(await request.run_accept(self._hello), peer, None))
        except OSError as error:  # a spare that the peer has closed ends like this too
            level = logging.WARNING if isinstance(error, ProtocolError) else logging.DEBUG
            log.log(level, "%s: not kept: %s", request.peer_address, error)

    # Dialing.

    def _connect(self, task: Task[Member], target: Address, options: Options) -> None:
        if self.closed:
            task.fail(Closed(f"the node at {self.address} is closed"))
        elif member := self._open_to(target):
            self._hand_over(member, task)
        elif not task.finished:
            if (dial := self._dials.get(target)) is None:
                dial = self._dials[target] = _Dial(target, Job(self.reactor, task.step))
                dial.job.start(self._dial(dial, options))
            dial.waiters.append(task)
            task.step, task.on_cancel = dial.job.step, lambda: self._withdraw(dial, task)

    def _open_to(self, target: Address) -> Member | None:
        peer = self._known.get(target)
        current = None if peer is None else self._referee.current(peer)
        assert current is None or isinstance(current, Member)
        return current

    def _withdraw(self, dial: _Dial, task: Task[Member]) -> None:
        dial.waiters.remove(task)
        # Once it is established the peer may be using it, so it carries on to `accept`.
        if not dial.waiters and not dial.established and dial.job.cancel():
            del self._dials[dial.address]

    async def _dial(self, dial: _Dial, options: Options) -> None:
        try:
            channel = await opening.dial(
                self.reactor, dial.address, None, self._hello, options, dial.set_step
            )
            node_id = nodes.parse_hello(channel.opened.private_data)
            if node_id is None:
                channel.abort()
                raise ProtocolError(f"{dial.address} is not a node; use ferrule.connect for it")
            if not self._may_claim(channel.opened.private_data, channel.opened.peer_der):
                channel.abort()
                raise AuthenticationError(f"{dial.address}: its {_NOT_ITS_ID}")
            dial.established = True
            dial.set_step(f"agreeing with {dial.address} on one connection")
            peer = self._known[dial.address] = self._referee.peer(node_id, dialed=True)
            await self._settle(Member(channel, peer, dial))
        except Exception as error:
            if member := self._open_to(dial.address):
                self._succeed(dial, member)
            else:
                self._fail(dial, detached(error))

    def _take_waiters(self, dial: _Dial) -> list[Task[Member]]:
        if self._dials.get(dial.address) is dial:
            del self._dials[dial.address]
        waiters, dial.waiters = dial.waiters, []
        for task in waiters:
            task.on_cancel = None
        return waiters

    def _succeed(self, dial: _Dial, member: Member) -> None:
        self._known[dial.address] = member.peer
        for task in self._take_waiters(dial):
            self._hand_over(member, task)

    def _fail(self, dial: _Dial, error: Exception) -> None:
        for task in self._take_waiters(dial):
            task.fail(error)

    # Choosing.

    async def _settle(self, member: Member) -> None:
        channel = member.channel
        if self.closed:
            channel.close_unattended()
            return
        self._undecided.add(member)
        try:
            self._referee.established(member)
            self._plan_look()
            while member.undecided:
                note = await outcome(start_reserved_receive(channel, nodes.NOTE_TAG))
                if not member.undecided or self.closed:
                    break
                try:
                    self._referee.heard(member, Note.parse(bytes(note)))
                except ProtocolError as error:
                    channel.abort()
                    raise blamed(member.name, error) from None
        finally:
            self._undecided.discard(member)
            if member.undecided:
                self._referee.ended(member)

    def is_open(self, candidate: Candidate) -> bool:
        channel = _member(candidate).channel
        channel.refresh()
        return not channel.closed

    def tell(self, candidate: Candidate, note: Note) -> None:
        with contextlib.suppress(OSError):  # whoever reads from it next is told
            start_reserved_send(_member(candidate).channel, note.pack(), nodes.NOTE_TAG)

    def keep(self, candidate: Candidate) -> None:
        member = _member(candidate)
        member.connection = self._wrap(member.channel)
        self._kept.add(member)
        member.claims += 1
        if member.dial is not None:
            self._succeed(member.dial, member)
        self._give_back(member, first=False)

    def drop(self, candidate: Candidate, instead: Candidate) -> None:
        member = _member(candidate)
        member.channel.close_unattended()
        if member.dial is not None:
            self._succeed(member.dial, _member(instead))

    def _hand_over(self, member: Member, task: Task[Member]) -> None:
        if task.succeed(member):
            if member in self._arrivals.items:
                self._arrivals.items.remove(member)
            else:
                member.claims += 1

    def _give_back(self, member: Member, *, first: bool = True) -> None:
        """A connection that no call has returned is for `accept`, since the peer may send on it."""
        if member.claims > 1:
            member.claims -= 1
        elif not self.closed:
            (self._arrivals.put_back if first else self._arrivals.put)(member)

    def _plan_look(self) -> None:
        delay = _LOOK_SOON if self._has_spares() else _LOOK_LATER
        if self._look is not None:
            if self._look.when <= time.monotonic() + delay:
                return
            self._look.cancel()
        self._look = self.reactor.call_later(delay, self._forget_ended)

    def _has_spares(self) -> bool:
        return any(member.state is nodes.State.SPARE for member in self._undecided)

    def _forget_ended(self) -> None:
        self._look = None
        for member in [member for member in self._kept if member.channel.closed]:
            self._referee.ended(member)
            if member.channel.over:
                self._kept.remove(member)
        peers = {member.peer for member in self._kept | self._undecided}
        self._known = {address: peer for address, peer in self._known.items() if peer in peers}
        if peers:
            self._plan_look()


def _member(candidate: Candidate) -> Member:
    assert isinstance(candidate, Member)
    return candidate
