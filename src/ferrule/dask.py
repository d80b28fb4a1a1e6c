"""The `ferrule://` scheme for Dask's `distributed`, which finds it by entry point.

Each of Dask's frames is one message, so it leaves uncopied and arrives in a buffer of its own.
Several frames are preceded by their count. Sends are started and not awaited, because Dask
expects that a write never waits for the reader.
"""

import asyncio
import contextlib
import errno
import inspect
import logging
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm.addressing import get_address_host, parse_host_port, unparse_host_port
from distributed.comm.core import (
    BaseListener,
    Comm,
    CommClosedError,
    Connector,
    FatalCommClosedError,
)
from distributed.comm.tcp import TCPBackend
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.utils import ensure_memoryview, get_ip, nbytes

from ferrule import aio

__all__ = ["Backend"]

_PREFIX = "ferrule://"
_CONFIG = "distributed.comm.ferrule"
_SECRET_VARIABLE = "DASK_DISTRIBUTED__COMM__FERRULE__SECRET"
_PRIVATE_DATA = b"dask 1"
_COUNT_MARK = b"\xc1"  # a first frame is msgpack, which never begins with this
_COUNT_SIZE = 4

_log = logging.getLogger("ferrule.dask")
_tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly


def _timeout(name: str) -> float:
    return float(parse_timedelta(dask.config.get(f"distributed.comm.timeouts.{name}")))


def _options(location: str, connection_args: dict[str, Any]) -> dict[str, Any]:
    options = dict(dask.config.get(_CONFIG, None) or {})
    if unknown := options.keys() - {"transports", "secret", "encrypt"}:
        names = ", ".join(sorted(unknown))
        raise ValueError(f"{_CONFIG} takes transports, secret and encrypt, not {names}")
    if isinstance(options.get("transports"), str):
        options["transports"] = options["transports"].replace(",", " ").split()
    options["secret"] = _as_written(options.get("secret"))
    options["ssl"] = connection_args.get("ssl_context")
    if connection_args.get("require_encryption"):
        secret = (
            os.environ.get("FERRULE_SECRET") if options["secret"] is None else options["secret"]
        )
        if not secret and options["ssl"] is None:
            raise RuntimeError(
                f"Dask's configuration requires encryption, but {_PREFIX}{location} has neither "
                "certificates nor a secret"
            )
        options["encrypt"] = True
    return options | {
        "peer_timeout": _timeout("tcp"),
        "handshake_timeout": _timeout("connect"),
        "max_message_size": sys.maxsize,
    }


def _as_written(secret: object) -> object:
    """Dask reads a variable as a Python literal, so 1234, 1e5 or 0x1f comes as a number."""
    if secret is None or secret is False or isinstance(secret, str | bytes):
        return secret
    for name, text in os.environ.items():
        if name.upper() == _SECRET_VARIABLE:
            read = dask.config.get(f"{_CONFIG}.secret", None, dask.config.collect_env({name: text}))
            if repr(read) == repr(secret):
                return os.fsencode(text)
    return str(secret) if type(secret) is int else secret


def _uri(host: str, port: int) -> str:
    return _PREFIX + unparse_host_port(host, port)


def _spawn(coroutine: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(coroutine)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


class _FerruleComm(Comm):
    def __init__(self, connection: aio.Connection, peer: str, deserialize: bool) -> None:
        super().__init__(deserialize=deserialize)
        self._connection = connection
        self._ended = False
        # Dask's own code reads these two.
        self._local_addr = _uri(connection.local_address.host, connection.local_address.port)
        self._peer_addr = peer
        self._shard_size = parse_bytes(dask.config.get("distributed.comm.shard"))

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    @property
    def extra_info(self) -> dict[str, Any]:
        info: dict[str, Any] = {"transport": self._connection.transport}
        if (certificate := self._connection.peer_certificate) is not None:
            info["peercert"] = certificate
        return info

    async def read(self, deserializers: Any = None) -> Any:
        self._check_open()
        try:
            first = await self._connection.recv()
            if first.startswith(_COUNT_MARK):
                count = int.from_bytes(first[1 : 1 + _COUNT_SIZE], "little")
                frames = [memoryview(await self._connection.recv()) for _ in range(count)]
            else:
                frames = [memoryview(first)]
        except OSError as error:
            raise self._failure(error) from error
        except BaseException:
            self.abort()  # the reply that was awaited must not reach the comm's next user
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            raise self._failure(error) from error

    async def write(self, msg: Any, serializers: Any = None, on_error: Any = "message") -> int:
        self._check_open()
        # Shards serve only compression here, and the reader would have to join them by copying.
        compresses = self.handshake_options.get("compression")
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers,
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            frame_split_size=self._shard_size if compresses else sys.maxsize,
        )
        if len(frames) > 1:
            frames.insert(0, _COUNT_MARK + len(frames).to_bytes(_COUNT_SIZE, "little"))
        try:
            for frame in frames:
                # A frame is its memory as it lies, and `isend` would put that in C order.
                self._connection.isend(ensure_memoryview(frame))
        except OSError as error:
            # Not aborted: what the peer sent before it went may still be read.
            raise CommClosedError(f"in {self!r}: {error}") from error
        except BaseException:
            self.abort()  # the peer may have some of the frames
            raise
        return sum(map(nbytes, frames))

    async def close(self) -> None:
        self._ended = True
        with contextlib.suppress(OSError):
            await self._connection.close(timeout=_timeout("tcp"))

    def abort(self) -> None:
        self._ended = True
        self._connection.abort()

    def closed(self) -> bool:
        # Dask's servers stop reading a closed comm, so it stays open while messages remain.
        connection = self._connection
        return self._ended or (connection.closed and not connection.stats()["bytes_buffered"])

    def _check_open(self) -> None:
        if self._ended:
            raise CommClosedError(f"{self!r} was used after it had closed")

    def _failure(self, error: Exception) -> CommClosedError:
        if not isinstance(error, aio.Closed):  # a clean close is left to finish
            self._connection.abort()
        self._ended = True
        return CommClosedError(f"in {self!r}: {type(error).__name__}: {error}")


class _Connector(Connector):
    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Comm:
        options = _options(address, connection_args)
        if options["ssl"] is not None:
            options["server_hostname"] = connection_args.get("server_hostname") or None
        try:
            connection = await aio.connect(
                parse_host_port(address), private_data=_PRIVATE_DATA, timeout=None, **options
            )
        except (aio.AuthenticationError, aio.TransportUnavailable) as error:
            raise FatalCommClosedError(str(error)) from error  # which Dask does not retry
        except OSError as error:
            raise CommClosedError(str(error)) from error
        return _FerruleComm(connection, _PREFIX + address, deserialize)


class _Listener(BaseListener):
    prefix = _PREFIX

    def __init__(
        self,
        location: str,
        handler: Callable[[Comm], Any],
        deserialize: bool,
        *,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        self._options = _options(location, connection_args)
        self._host, self._port = parse_host_port(location, default_port)
        self._handler, self._deserialize, self._allow_offload = handler, deserialize, allow_offload
        self._default_host = default_host
        self._listener: aio.Listener[aio.Connection] | None = None

    async def start(self) -> None:
        if self._host:
            listener = await self._listen(self._host, dualstack=False)
            self._host = listener.address.host
        else:
            listener = await self._listen_everywhere()
            self._host = "0.0.0.0"
        self._listener, self._port = listener, listener.address.port
        _spawn(self._accept_all(listener))

    async def _listen_everywhere(self) -> aio.Listener[aio.Connection]:
        try:
            return await self._listen("::", dualstack=True)
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
        return await self._listen("0.0.0.0", dualstack=False)

    async def _listen(self, host: str, *, dualstack: bool) -> aio.Listener[aio.Connection]:
        backlog = int(dask.config.get("distributed.comm.socket-backlog"))
        address = host, self._port
        return await aio.listen(address, backlog=backlog, dualstack_ipv6=dualstack, **self._options)

    def stop(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    @property
    def listen_address(self) -> str:
        return _uri(self._host, self._port)

    @property
    def contact_address(self) -> str:
        host = self._host
        if host in ("0.0.0.0", "::"):
            host = ensure_concrete_host(host, self._default_host or self._host_facing_scheduler())
        return _uri(host, self._port)

    def _host_facing_scheduler(self) -> str | None:
        """A worker passes this as `default_host` only to Dask's own schemes."""
        scheduler = getattr(getattr(self._handler, "__self__", None), "scheduler", None)
        address = getattr(scheduler, "address", None)
        return get_ip(get_address_host(address)) if address else None

    async def _accept_all(self, listener: aio.Listener[aio.Connection]) -> None:
        try:
            async for request in listener:
                if request.private_data == _PRIVATE_DATA:
                    _spawn(self._serve(request))
                else:
                    request.reject(b"this port speaks " + _PRIVATE_DATA)
        finally:
            listener.close()

    async def _serve(self, request: aio.Request[aio.Connection]) -> None:
        peer = _uri(request.peer_address.host, request.peer_address.port)
        try:
            comm = _FerruleComm(await request.accept(), peer, self._deserialize)
        except OSError as error:
            _log.info("%s was not accepted: %s", peer, error)
            return
        comm.allow_offload = self._allow_offload
        if self._listener is None:  # stopped meanwhile, so nobody else would end this comm
            comm.abort()
            return
        try:
            await self.on_connection(comm)
        except Exception as error:
            comm.abort()
            _log.info("%s did not finish Dask's handshake: %r", peer, error)
            return
        try:
            if inspect.isawaitable(handling := self._handler(comm)):
                await handling
        except Exception:
            comm.abort()
            _log.exception("the handler for %s failed", peer)


class Backend(TCPBackend):
    """Addresses mean what they do with `tcp://`. Options come from `distributed.comm.ferrule`."""

    def get_connector(self) -> Connector:
        return _Connector()

    def get_listener(
        self, loc: str, handle_comm: Callable[[Comm], Any], deserialize: bool, **arguments: Any
    ) -> BaseListener:
        return _Listener(loc, handle_comm, deserialize, **arguments)
