"""What the blocking and the asyncio objects have in common: everything that does not wait."""

from typing import TYPE_CHECKING, Any, cast

from ferrule._base.address import Address
from ferrule._base.errors import BufferTooSmall
from ferrule._base.options import Buffer
from ferrule._runtime.tasks import Task, submit
from ferrule._transports.rdma.fabric_address import FabricAddress
from ferrule.compat._plain.settings import check_range

if TYPE_CHECKING:
    from ferrule._transports.rdma.cm import Parameters
    from ferrule._transports.rdma.endpoints import Endpoint
    from ferrule._transports.rdma.listener import RdmaRequest
    from ferrule._transports.rdma.plain import PlainConnection
    from ferrule._transports.rdma.verbs import Memory


class FabricFacts:
    """What the connection manager knows, of a request or a connection."""

    @property
    def _endpoint(self) -> "Endpoint":
        request: RdmaRequest[Any] = cast(Any, self)._request
        return request.endpoint

    @property
    def device(self) -> tuple[str, int]:
        """The name of the local RDMA device, and the number of its port."""
        return self._endpoint.device_name or "", self._endpoint.port_number

    @property
    def peer_fabric_address(self) -> FabricAddress | None:
        """None only if XRC shares a queue pair on InfiniBand, where the kernel does not say."""
        return self._endpoint.fabric_address

    @property
    def peer_parameters(self) -> "Parameters":
        """The fields of `rdma_conn_param` that came from the peer, as librdmacm reports them."""
        return self._endpoint.peer_parameters


class ConnectionBase(FabricFacts):
    def __init__(self, inner: "PlainConnection") -> None:
        self._inner = inner

    def __del__(self) -> None:
        if not self.closed:
            self._inner.reactor.call_soon(self._inner.shutdown)

    def __repr__(self) -> str:
        return f"<RDMA connection to {self.peer_address}, {'closed' if self.closed else 'open'}>"

    def __reduce__(self) -> Any:
        raise TypeError("a connection cannot be copied or sent to another process")

    @property
    def _endpoint(self) -> "Endpoint":
        return self._inner.endpoint

    @property
    def private_data(self) -> bytes:
        """What the peer sent with its request or its acceptance."""
        return self._endpoint.private_data

    @property
    def transport(self) -> str:
        return "rdma"

    @property
    def local_address(self) -> Address:
        return self._endpoint.local_address

    @property
    def peer_address(self) -> Address:
        return self._endpoint.peer_address

    @property
    def closed(self) -> bool:
        """Whether either side has closed it or it has failed. Messages may remain to be read."""
        return self._inner.error is not None or self._inner.reactor.inherited

    def _start(self, step: str, verb: Any, *args: object) -> Task[None]:
        task: Task[None] = Task(self._inner.reactor, f"{step} {self.peer_address}")
        task.launch(verb, task, *args)
        return task

    def _start_send(self, data: Buffer) -> Task[None]:
        return self._start("sending to", self._inner.send, bytearray(view_of(data)))

    def _start_recv(self) -> Task[bytearray]:
        return self._inner.messages.get(f"waiting for a message from {self.peer_address}")

    def _land(self, into: memoryview, message: bytearray) -> int:
        size = len(message)
        if size > len(into):
            raise BufferTooSmall(
                f"message from {self.peer_address} has {size} bytes but the buffer holds "
                f"{len(into)}; it is still queued, so receive it into a larger buffer",
                size,
            )
        into[:size] = message
        return size

    def _start_access(self, address: int, key: int, copy: bytearray, writing: bool) -> Task[None]:
        address = check_range("address", address, 0, 2**64 - 1 - len(copy))
        key = check_range("key", key, 0, 2**32 - 1)
        step = "writing to the memory of" if writing else "reading the memory of"
        return self._start(step, self._inner.access, copy, address, key, writing)

    def _start_register(self, buffer: Buffer, writable: bool) -> "Task[Memory]":
        inner, view = self._inner, bytes_of(buffer, writable=writable)
        if not view:
            raise ValueError("cannot register an empty buffer")
        return submit(
            inner.reactor,
            "registering memory",
            lambda: inner.register(view, writable),
            undo=inner.deregister,
        )

    def _start_close(self) -> Task[None] | None:
        if self._inner.reactor.inherited:
            return None
        return self._start("closing, and so aborted the connection to", self._inner.close)

    def _start_abort(self) -> Task[None] | None:
        if self._inner.reactor.inherited:
            return None
        return _regardless(self._inner, self._inner.abort)


class RegionBase:
    def __init__(self, memory: "Memory", connection: ConnectionBase) -> None:
        self._memory, self._connection = memory, connection

    @property
    def address(self) -> int:
        return self._memory.address

    @property
    def key(self) -> int:
        """The remote key, which the peer needs with the address."""
        return self._memory.key

    @property
    def size(self) -> int:
        return self._memory.size

    def _start_close(self) -> Task[None] | None:
        inner = self._connection._inner
        if inner.reactor.inherited:
            return None
        return _regardless(inner, inner.deregister, self._memory)


def _regardless(inner: "PlainConnection", call: Any, *args: object) -> Task[None]:
    """The call is made even if the wait for it is cancelled."""
    inner.reactor.call_soon(call, *args)
    return submit(inner.reactor, "closing", lambda: None)


def view_of(data: Buffer) -> memoryview:
    view = memoryview(data)
    if view.format == "O":
        raise TypeError("a buffer of Python objects holds only pointers; serialize it first")
    return view


def bytes_of(buffer: Buffer, *, writable: bool) -> memoryview:
    view = view_of(buffer)
    if writable and view.readonly:
        raise TypeError(f"the buffer must be writable, and this {type(buffer).__name__} is not")
    if not view.c_contiguous:
        raise ValueError("the buffer must be contiguous")
    return view.cast("B") if view.nbytes else memoryview(bytearray())
