"""A member's listener, for the connections of every group that descends from its first."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule._base.address import Address
from ferrule._base.errors import ProtocolError
from ferrule._base.options import Options
from ferrule._connect import opening
from ferrule._connect.groups.talking import Jobs, address_in, hear
from ferrule._progress.channel import Channel
from ferrule._protocol.group_messages import Knock, Link, Listening, parse
from ferrule._protocol.membership_messages import MAX_NEWCOMER_SIZE
from ferrule._runtime.listening import Listener, PendingRequest
from ferrule._runtime.reactor import Reactor

Request = PendingRequest[Channel]
BACKLOG = 4096
MAX_WAITING = 1024  # newcomers


async def listen(
    reactor: Reactor, address: Address, options: Options, on_request: Callable[[Request], object]
) -> Listener[Channel]:
    listener = await opening.open_listener(reactor, address, BACKLOG, options)
    answers_ping = listener.answer_itself

    def answer(request: Request) -> bool:
        if not answers_ping(request):
            on_request(request)
        return True

    listener.answer_itself = answer
    return listener


class Newcomer(NamedTuple):
    channel: Channel
    details: bytes  # a name that no other has, a space, and its address


class Door:
    """It closes with the last of its users."""

    def __init__(self, reactor: Reactor, options: Options) -> None:
        self.reactor, self.options = reactor, options
        self.groups: dict[str, Callable[[int, Request], object]] = {}
        self._early: dict[Request, Link] = {}  # for groups that this member has yet to learn of
        self._newcomers: dict[Channel, bytes | None] = {}
        self._jobs = Jobs(reactor)
        self._users = 1

    async def open(self, host: str, scheme: str | None) -> None:
        address = Address(host, 0, scheme)
        self._listener = await listen(self.reactor, address, self.options, self._on_request)
        self.address = self._listener.address

    def retain(self) -> None:
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._listener.shutdown()
            self._jobs.cancel()
            for channel in self._newcomers:
                channel.close_unattended()

    def expect(self, group: str, on_link: Callable[[int, Request], object]) -> None:
        self.groups[group] = on_link
        self._pass_on()

    def newcomers(self) -> list[Newcomer]:
        """For any thread."""
        waiting = self._newcomers.copy().items()
        return [Newcomer(each, details) for each, details in waiting if details and not each.closed]

    def take(self, newcomer: Newcomer) -> None:
        self._newcomers.pop(newcomer.channel, None)

    def _on_request(self, request: Request) -> None:
        try:
            message: Any = parse(request.private_data, Link, Knock)
        except ProtocolError:
            request.reject(b"this is a member of a group; Group.join dials it")
            return
        if len(self._listener.unanswered) > BACKLOG or (
            isinstance(message, Knock) and len(self._newcomers) >= MAX_WAITING
        ):
            request.reject(b"too many are waiting")
        elif isinstance(message, Knock):
            self._jobs.spawn(self._attend(request))
        else:
            self._early[request] = message
            self._pass_on()

    def _pass_on(self) -> None:
        for request, link in list(self._early.items()):
            if request not in self._listener.unanswered:
                del self._early[request]
            elif link.group in self.groups:
                del self._early[request]
                self.groups[link.group](link.rank, request)

    async def _attend(self, request: Request) -> None:
        try:
            channel = await request.run_accept(b"")
        except OSError:
            return
        self._newcomers[channel] = None
        with contextlib.suppress(OSError):
            address = address_in((await hear(channel, Listening)).address)
            details = f"{os.urandom(8).hex()} {address}".encode()
            if len(details) <= MAX_NEWCOMER_SIZE:
                self._newcomers[channel] = details
                await hear(channel)  # it has no more to say, so this finds that it has gone
        self._newcomers.pop(channel, None)
        channel.close_unattended()
