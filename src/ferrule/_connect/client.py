"""The client's side of the handshake."""

from collections.abc import Callable

from ferrule._base.address import Address
from ferrule._base.errors import (
    AuthenticationError,
    Error,
    ProtocolError,
    TransportUnavailable,
    blamed,
    printable,
    rejected,
)
from ferrule._base.options import Options
from ferrule._connect.handshake import Handshake, encryption, reason_of, upgrade_to
from ferrule._protocol.handshake import (
    ACCEPT,
    HELLO,
    INVITE,
    JOINED,
    PASS,
    REFUSE,
    REJECT,
    VERSION,
    VERSION_REMEDY,
    Hello,
    Kind,
    Refusal,
    VersionMismatch,
    decode_note,
    describe_versions,
    encode_note,
    transport_named,
    versions_in,
)
from ferrule._protocol.stream import Stream
from ferrule._runtime import sockets
from ferrule._runtime.reactor import Reactor, log
from ferrule._runtime.tasks import Job, outcome
from ferrule._transports.opening import Opened
from ferrule._transports.tcp import keep_alive

# A transport that does not answer, as behind a firewall, must leave time for the next one.
_JOIN_TIMEOUT_FRACTION = 0.4
_ANSWERS = (ACCEPT, REJECT, PASS, INVITE)


async def dial(
    reactor: Reactor,
    address: Address,
    source: Address | None,
    private_data: bytes,
    options: Options,
    set_step: Callable[[str], None],
) -> Opened:
    usable, obstacles = _usable_transports(address, options)
    if options.uses_tls:
        encryption().require_openssl()
    sock, peer = await sockets.dial(reactor, address, source, set_step)
    client = _Client(reactor, sock, peer, options, is_server=False)
    client.passed_over = obstacles
    if options.ssl is not None:
        named = options.server_hostname
        client.server_hostname = address.host.partition("%")[0] if named is None else named
    try:
        return await client.run(usable, private_data, set_step)
    except VersionMismatch as error:
        raise ProtocolError(f"cannot connect to {client.peer_address}: {error}") from None
    except ProtocolError as error:
        raise blamed(client.peer_address, error) from None
    except AuthenticationError as error:
        remedy = "; give both sides the same secret" if "secret" in str(error) else ""
        raise AuthenticationError(
            f"cannot authenticate with {client.peer_address}: {error}{remedy}"
        ) from error.__cause__
    finally:
        client.close()


def _usable_transports(
    address: Address, options: Options
) -> tuple[tuple[str, ...], dict[str, str]]:
    """With what rules out each of the others."""
    usable, obstacles = [], {}
    for name in options.transports:
        if name != "tcp" and (obstacle := upgrade_to(name).obstacle(options)):
            obstacles[name] = obstacle
        else:
            usable.append(name)
    if not usable:
        reasons = "; ".join(f"{name}: {why}" for name, why in obstacles.items())
        raise TransportUnavailable(f"no transport to {address} can be used ({reasons})")
    return tuple(usable), obstacles


class _Client(Handshake):
    async def run(
        self, usable: tuple[str, ...], private_data: bytes, set_step: Callable[[str], None]
    ) -> Opened:
        options, peer = self.options, str(self.peer_address)
        if options.uses_tls:
            self.say(HELLO, self.hello_before_tls())
            self.flush()
            keep_alive(self.sock.fileno(), options.peer_timeout)
            set_step(f"waiting for the hello of {peer}")
            await self._hear_hello()
            set_step(f"waiting for {peer} to prove {self.credential}")
            await encryption().start_tls(self)
        self.say(HELLO, self.own_hello(usable, private_data))
        self.flush()
        keep_alive(self.sock.fileno(), options.peer_timeout)
        log.debug("%s: said hello from %s", peer, self.local_address())
        set_step(f"waiting for the hello of {peer}")
        if options.uses_tls:
            await encryption().hear_terms(self)
        hello = await self._hear_hello()
        while True:
            set_step(f"waiting for {peer} to accept")
            kind, body = await self.hear(*_ANSWERS)
            code, data = decode_note(body)
            if kind is REJECT:
                raise rejected(peer, data)
            name = transport_named(code)
            if name not in usable or name in self.passed_over:
                raise ProtocolError(f"it named the transport {name}, which is not on offer")
            if kind is ACCEPT:
                return self._accepted(name, hello, data)
            self.drop_stream()
            if kind is PASS:
                self.passed_over[name] = f"at the server: {printable(data)}"
            else:
                set_step(f"setting up {name} with {peer}")
                await self._join(name, code, data, last=name == usable[-1])

    async def _hear_hello(self) -> Hello:
        _, body = await self.hear(HELLO)
        if (versions := versions_in(body)) != (VERSION, VERSION):
            raise _mismatch(f"it chose {describe_versions(*versions)}")
        hello = Hello.decode(body)
        if difference := self.unequal_protection(hello):
            raise AuthenticationError(difference)
        return hello

    def _accepted(self, name: str, hello: Hello, private_data: bytes) -> Opened:
        if name != ("tcp" if self.stream is None else self.stream.name):
            raise ProtocolError(f"it accepted over {name}, which was not set up")
        if reasons := self.passed_over:
            better = self.options.transports[: self.options.transports.index(name)]
            self.passed_over = {key: reasons[key] for key in better if key in reasons}
        return self.conclude(hello, private_data)

    async def _join(self, name: str, code: int, details: bytes, *, last: bool) -> None:
        if name == "tcp":
            raise ProtocolError("it invited us to tcp, which needs no invitation")
        if name == "shm" and self.shm_obstacle:
            raise ProtocolError("it invited us to shm, although it is not known to be on this host")
        job: Job[Stream] = Job(self.reactor, "with no answer", undo=lambda stream: stream.close())
        job.start_now(upgrade_to(name).join(self.info_for(name), details))
        try:
            limit = None if last else self.options.handshake_timeout * _JOIN_TIMEOUT_FRACTION
            self.stream = await outcome(job, limit)
        except OSError as error:
            reason = self.passed_over[name] = reason_of(error)
            log.debug("%s: passing over %s: %s", self.peer_address, name, reason)
            self.say(PASS, encode_note(code, reason.encode()[:400]))
        else:
            self.say(JOINED, encode_note(code))

    def out_of_turn(self, kind: Kind, body: bytes) -> Error:
        if kind is not REFUSE:
            return super().out_of_turn(kind, body)
        code, text = decode_note(body)
        if code == Refusal.TRANSPORT:
            return TransportUnavailable(self.no_transport())
        if code == Refusal.VERSION:
            return _mismatch(f"it says '{printable(text)}'")
        error: type[Error] = AuthenticationError if code == Refusal.SECRET else ProtocolError
        return error(f"it says '{printable(text)}'")


def _mismatch(answer: str) -> VersionMismatch:
    return VersionMismatch(
        f"this side speaks wire version {VERSION}, but {answer}; {VERSION_REMEDY}"
    )
