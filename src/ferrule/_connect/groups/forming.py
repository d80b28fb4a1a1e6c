"""How the first group forms: the members meet at rank 0, and learn each other's addresses.

Each then listens only on the address by which it reached rank 0.
"""

import contextlib
import ipaddress
import os
import time
from collections.abc import Callable
from typing import Any

from ferrule._base.address import Address, AddressLike, parse_address, parse_destination
from ferrule._base.errors import Error, GroupBroken, ProtocolError
from ferrule._base.options import OptionArguments, Options, check_count, parse_options
from ferrule._connect import opening
from ferrule._connect.groups import stores
from ferrule._connect.groups.door import Door, Request, listen
from ferrule._connect.groups.linking import link, patience_for
from ferrule._connect.groups.mesh import Mesh
from ferrule._connect.groups.talking import Jobs, address_in, hear, tell
from ferrule._progress.channel import Channel
from ferrule._protocol.group_messages import (
    MAX_SIZE,
    Claim,
    Knock,
    Listen,
    Listening,
    Refusal,
    Waiting,
    Welcome,
    name_ranks,
    pack,
    parse,
    quoted,
)
from ferrule._runtime.reactor import Reactor, get_reactor
from ferrule._runtime.tasks import Job, outcome

LOOPBACK = Address("127.0.0.1", 0)
_NEWS_INTERVAL = 0.05
_LINGER = 3.0  # after a conflict, so that members that come a moment later learn of it too
_ASKING_TIME = 2.0
_RESTART_TIME = 0.5


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host.partition("%")[0]).is_loopback


def _not_come(missing: list[int], options: Options) -> str:
    hint = " (or with another secret)" if options.secret else ""
    return f"{name_ranks(missing)} {'have' if missing[1:] else 'has'} not come{hint}"


class _Forming:
    def __init__(self, address: Address, given: OptionArguments, timeout: float) -> None:
        self.options = parse_options(address, given, listens=True, dials=True)
        self.reactor: Reactor = get_reactor()
        self.address, self.timeout = address, timeout
        self.job: Job[Mesh] = Job(self.reactor, "forming a group", undo=Mesh.shut_down)
        self.door: Door | None = None
        self.channels: dict[int, Channel] = {}

    def start(self, steps: Callable[[], Any]) -> Job[Mesh]:
        return self.job.start(self._run(steps))

    async def _run(self, steps: Callable[[], Any]) -> Mesh:
        try:
            mesh: Mesh = await steps()
            return mesh
        finally:
            for channel in self.channels.values():
                channel.close_unattended()
            if self.door:
                self.door.release()

    def set_step(self, step: str) -> None:
        self.job.step = f"forming a group: {step}"

    async def dial(self, address: Address, hello: tuple[Any, ...]) -> Channel:
        return await opening.dial(
            self.reactor, address, None, pack(hello), self.options, lambda step: None
        )

    async def dial_when_listening(
        self, hello: tuple[Any, ...], set_step: Callable[[str], None]
    ) -> Channel:
        return await opening.once_listening(
            lambda: self.dial(self.address, hello), self.address, set_step
        )

    async def open_door(self, host: str) -> Door:
        door = Door(self.reactor, self.options)
        await door.open(host, self.address.scheme)
        self.door = door
        return door

    def mesh_for(self, door: Door, welcome: Welcome) -> Mesh:
        if not welcome.rank < len(welcome.addresses) <= MAX_SIZE:
            raise ProtocolError("the group that was described has no place for this member")
        addresses = list(map(address_in, welcome.addresses))
        return Mesh(door, welcome.group, welcome.rank, addresses, self.timeout)

    async def link_all(self, mesh: Mesh) -> Mesh:
        self.set_step("connecting to the other members")
        await link(mesh, self.channels)
        if len(mesh.channels) + 1 < mesh.size:
            error = mesh.fate.explain()
            mesh.shut_down()
            raise error
        return mesh


class _Guest(_Forming):
    async def form(self, rank: int, size: int, store: Any) -> Mesh:
        def not_found(why: str) -> None:
            self.set_step(f"rank 0 has not come, or has had another rank {rank} already ({why})")

        if store is None:
            not_found(f"{self.address} does not answer")
            channel = await self.dial_when_listening(Claim(rank, size, ""), not_found)
        else:
            channel = await stores.find(
                self.reactor,
                store,
                lambda address, token: self.dial(address, Claim(rank, size, token)),
                not_found,
            )
        self.channels[0], host = channel, channel.opened.local_address.host
        self.set_step("waiting for the other members")
        hint = (await self._hear(Listen)).host
        door = await self.open_door(parse_address((hint, 0)).host if _is_loopback(host) else host)
        tell(channel, Listening(str(door.address)))
        welcome = await self._hear(Welcome)
        if (welcome.rank, len(welcome.addresses)) != (rank, size):
            raise ProtocolError("rank 0 described another group than this member's")
        return await self.link_all(self.mesh_for(door, welcome))

    async def _hear(self, kind: Any) -> Any:
        while True:
            try:
                message = await hear(self.channels[0], kind, Waiting, Refusal)
            except OSError as error:
                text = f"rank 0 was lost while the group was forming ({error})"
                raise GroupBroken(text, lost=(0,)) from None
            if isinstance(message, Refusal):
                raise (TimeoutError if message.timed_out else Error)(quoted(message.text))
            if not isinstance(message, Waiting):
                return message
            if message.missing:
                self.set_step(_not_come(message.missing, self.options))

    async def join(self) -> Mesh:
        self.set_step(f"connecting to {self.address}")
        channel = self.channels[0] = await self.dial_when_listening(Knock(), self.set_step)
        door = await self.open_door(channel.opened.local_address.host)
        tell(channel, Listening(str(door.address)))
        self.job.step = f"waiting for the group of {self.address} to call admit()"
        try:
            welcome = await hear(channel, Welcome)
        except OSError as error:
            raise GroupBroken(f"the group ended before it admitted anyone ({error})") from None
        mesh = self.mesh_for(door, welcome)
        return await link(mesh, {}, welcome.absent, patience_for(self.options))


class _Host(_Forming):
    async def form(self, size: int, store: Any) -> Mesh:
        self._size, self._jobs = size, Jobs(self.reactor)
        self._token = "" if store is None else os.urandom(8).hex()
        self._claims = self._disputes = 0
        self._asked: set[Channel] = set()
        self._conflict = ""
        self._addresses: dict[int, Address] = {}
        try:
            door = await self._gather(store)
        except BaseException as error:
            gave_up = isinstance(error, GeneratorExit)
            text = f"rank 0 gave up {self.job.step}" if gave_up else str(error)
            for channel in self.channels.values():
                tell(channel, Refusal(gave_up, text))
            raise
        finally:
            self._jobs.cancel()
        name = os.urandom(8).hex()
        addresses = [door.address, *(self._addresses[rank] for rank in range(1, size))]
        for rank, channel in self.channels.items():
            tell(channel, Welcome(name, rank, list(map(str, addresses)), []))
        return await self.link_all(Mesh(door, name, 0, addresses, self.timeout))

    async def _gather(self, store: Any) -> Door:
        try:
            listener = await listen(self.reactor, self.address, self.options, self._on_request)
        except OSError as error:
            raise await self._ask_occupant(error) from None
        try:
            if store is not None:
                self.set_step("writing to the store")
                await stores.publish(store, listener.address, self._token)
                self._jobs.spawn(self._watch(store))
            while True:
                await self._wait_for_claims()
                door = self.door or await self.open_door(self._own_host(listener.address))
                if await self._hear_addresses(door):
                    return door
        finally:
            listener.shutdown()

    def _own_host(self, listening: Address) -> str:
        hosts = [channel.opened.local_address.host for channel in self.channels.values()]
        return min(hosts or [listening.host], key=_is_loopback)

    async def _hear_addresses(self, door: Door) -> bool:
        """False if one has left meanwhile, and may be started again."""
        self.set_step("waiting for the members to listen")
        for channel in set(self.channels.values()) - self._asked:
            self._asked.add(channel)
            tell(channel, Listen(door.address.host))
        while not self._conflict and len(self._asked) + 1 == self._size:
            if len(self._addresses) + 1 == self._size and not self._disputes:
                return True
            await self._jobs.change()
        return False

    async def _watch(self, store: Any) -> None:
        """The other rank 0 will have had the other members, so it has to be told."""

        async def claim(address: Address, token: str) -> Channel:
            return await self.dial(address, Claim(0, self._size, token))

        with contextlib.suppress(Exception):  # the store is not needed any more
            await stores.wait_for_rival(store, self._token)
            self._conflict = "two members claim rank 0: another has written to the store"
            job: Job[Channel] = Job(self.reactor, "", undo=Channel.abort)
            job.start_now(stores.find(self.reactor, store, claim, lambda why: None))
            (await outcome(job, _ASKING_TIME)).close_unattended()

    async def _ask_occupant(self, error: OSError) -> OSError:
        """Whoever has the address may be another rank 0, and then should know too."""
        if not self.address.port:
            return error

        async def ask() -> Refusal:
            self.channels[0] = await self.dial(self.address, Claim(0, self._size, ""))
            return await hear(self.channels[0], Refusal)

        job: Job[Refusal] = Job(self.reactor, "")
        with contextlib.suppress(OSError):
            return Error(quoted((await outcome(job.start_now(ask()), _ASKING_TIME)).text))
        return error

    async def _wait_for_claims(self) -> None:
        told: list[int] = []
        next_news = 0.0
        while not self._conflict:
            missing = [rank for rank in range(1, self._size) if rank not in self.channels]
            if not missing:
                return
            self.set_step(_not_come(missing, self.options))
            if missing != told and time.monotonic() >= next_news:
                told, next_news = missing, time.monotonic() + _NEWS_INTERVAL
                for channel in self.channels.values():
                    tell(channel, Waiting(missing))
            await self._jobs.change(None if missing == told else _NEWS_INTERVAL)
        self.set_step(self._conflict)
        for channel in self.channels.values():
            tell(channel, Refusal(False, self._conflict))
        deadline = time.monotonic() + min(_LINGER, self.timeout / 4)
        while self._claims + 1 < self._size and (left := deadline - time.monotonic()) > 0:
            await self._jobs.change(left)
        raise Error(self._conflict)

    def _on_request(self, request: Request) -> None:
        with contextlib.suppress(ProtocolError):
            if (claim := parse(request.private_data, Claim)).token == self._token:
                self._jobs.spawn(self._attend(request, claim))
                return
        request.reject(b"a group is forming here, and this is not one of its members")

    async def _attend(self, request: Request, claim: Claim) -> None:
        if (earlier := self.channels.get(claim.rank)) is not None:
            await self._wait_for_leaving(earlier)
        try:
            channel = await request.run_accept(b"")
        except OSError:
            return
        self._claims += 1
        self._jobs.note_change()
        if conflict := self._conflict or self._check(claim, request.peer_address):
            self._conflict = conflict
            tell(channel, Refusal(False, conflict))
            channel.close_unattended()
            return
        self.channels[claim.rank] = channel
        with contextlib.suppress(OSError):
            self._addresses[claim.rank] = address_in((await hear(channel, Listening)).address)
            self._jobs.note_change()
            await hear(channel)  # it has no more to say, so this finds that it has gone
        del self.channels[claim.rank]
        self._addresses.pop(claim.rank, None)
        self._asked.discard(channel)
        self._claims -= not self._conflict
        channel.abort()

    async def _wait_for_leaving(self, earlier: Channel) -> None:
        """A member that is started again can be here before the end of its last connection."""
        deadline = time.monotonic() + _RESTART_TIME
        self._disputes += 1
        while earlier in self.channels.values() and (left := deadline - time.monotonic()) > 0:
            await self._jobs.change(left)
        self._disputes -= 1

    def _check(self, claim: Claim, peer: Address) -> str:
        if claim.size != self._size or claim.rank >= self._size:
            return (
                f"the members differ in the group's size: rank 0 has size={self._size}, "
                f"but rank {claim.rank}, at {peer.host}, has size={claim.size}"
            )
        other = self.channels.get(claim.rank)
        if claim.rank and other is None:
            return ""
        first = self.address if other is None else other.opened.peer_address
        return f"two members claim rank {claim.rank}: one at {first.host} and one at {peer.host}"


def start_forming(
    address: AddressLike | None,
    rank: int,
    size: int,
    store: Any,
    host: str | None,
    timeout: float,
    given: OptionArguments,
) -> Job[Mesh]:
    size, rank = check_count("size", size), check_count("rank", rank, 0)
    if not rank < size <= MAX_SIZE:
        raise ValueError(
            f"rank must be below size, and size at most {MAX_SIZE}: not {rank}, {size}"
        )
    if address is not None:
        if store is not None or host is not None:
            raise TypeError("a group forms at an address, or else by a store and perhaps a host")
        where = parse_destination(address) if size > 1 else parse_address(address)
    elif store is None and size > 1:
        raise TypeError("a group needs an address, or a store")
    elif store is not None and not (hasattr(store, "set") and hasattr(store, "get")):
        raise TypeError(f"a store has set() and get(), and this {type(store).__name__} does not")
    elif host is not None:
        where = parse_address((host, 0))
    else:
        where = LOOPBACK if size == 1 else stores.EVERYWHERE
    if rank:
        guest = _Guest(where, given, timeout)
        return guest.start(lambda: guest.form(rank, size, store))
    first = _Host(where, given, timeout)
    return first.start(lambda: first.form(size, store))


def start_joining(address: AddressLike, timeout: float, given: OptionArguments) -> Job[Mesh]:
    guest = _Guest(parse_destination(address), given, timeout)
    return guest.start(guest.join)
