"""Every test here runs against a second process, on each transport and through each front.

On the host the transports are tcp, shm and TLS on tcp. In the RDMA guest, which is slow, they are
`rdma://` with blocking calls, and RDMA after a handshake over TCP with asyncio. The two guests
share those out, so that each test runs on both devices and on both routes, but twice in all.
"""

import collections
import importlib.util
import os
import zlib
from typing import NamedTuple

import pytest

from tests.contract.fronts import open_front, outcome
from tests.contract.remote import PATIENCE, Remote

GUEST = os.environ.get("RDMA_VM_A")
# It is too slow for the guest, and a wheel is tested without it.
WITH_TORCH = not GUEST and importlib.util.find_spec("torch") is not None
FRONTS = ("blocking", "asyncio", "uvloop")


class Route(NamedTuple):
    transport: str
    front: str
    address: str  # to listen on
    options: dict  # for both sides
    source: str | None = None

    @property
    def direct(self):
        return self.address.startswith("rdma://")


if GUEST:
    SOURCE = os.environ["RDMA_VM_B"]
    ROUTES = [
        Route("rdma", "blocking", f"rdma://{GUEST}:0", {}, SOURCE),
        Route("rdma", "asyncio", f"{GUEST}:0", {"transports": ["rdma"]}, SOURCE),
    ]
else:
    ROUTES = [
        Route(name, front, f"{name}://127.0.0.1:0", {})
        for name in ("tcp", "shm")
        for front in FRONTS
    ]
    ROUTES += [Route("tcp", front, "tcp://127.0.0.1:0", {"secret": "x"}) for front in FRONTS[:2]]


def pytest_collection_modifyitems(config, items):
    def belongs_here(item):
        route = getattr(getattr(item, "callspec", None), "params", {}).get("route")
        # How a connection opens depends on the device and the handshake together.
        if not GUEST or route not in ROUTES or item.path.name == "test_opening.py":
            return True
        cases[item.function, route.front] += 1
        turn = zlib.crc32(item.originalname.encode()) + cases[item.function, route.front]
        return route == ROUTES[(turn + (os.environ["RDMA_VM_PROVIDER"] == "siw")) % 2]

    cases = collections.Counter()
    if config.option.keyword:  # whoever names a test gets all of it
        return
    others = {item for item in items if not belongs_here(item)}
    config.hook.pytest_deselected(items=list(others))
    items[:] = [item for item in items if item not in others]


def name_of(route):
    return f"{route.transport}-{route.front}" + ("-tls" if "secret" in route.options else "")


@pytest.fixture(params=ROUTES, ids=name_of)
def route(request):
    return request.param


@pytest.fixture(scope="session")
def kept():
    fronts, remotes = {}, {}
    yield fronts, remotes
    for remote in remotes.values():
        remote.kill()
    for name in fronts.keys() - {"blocking"}:
        fronts[name].loop.close()


@pytest.fixture
def front(route, kept):
    if route.front not in kept[0]:
        kept[0][route.front] = open_front(route.front)
    return kept[0][route.front]


@pytest.fixture
def remote(route, kept):
    remotes = kept[1]
    if route.front not in remotes:
        remotes[route.front] = Remote(route.front)
    remote = remotes[route.front]
    yield remote

    def tidy(state):
        if "connection" in state:
            state.pop("connection").abort()
        if "listener" in state:
            state.pop("listener").close()

    if remote.busy or remote.process.poll() is not None:
        remotes.pop(route.front).kill()
    else:
        remote.call(tidy)


@pytest.fixture
def serve(route, remote):
    """Has the other process listen, as `listener`, and returns the address."""

    def serve(**options):
        address, options = route.address, {**route.options, **options}

        def listen(front, state):
            state["listener"] = front.listen(address, **options)
            return str(state["listener"].address)

        return remote.call(listen)

    return serve


@pytest.fixture
def dial(route, front):
    connections = []

    def dial(address, **options):
        options = {"source": route.source, "timeout": PATIENCE, **route.options, **options}
        connections.append(front.connect(address, **options))
        return connections[-1]

    yield dial
    for connection in connections:
        connection.abort()


@pytest.fixture
def connect(serve, dial, remote):
    """Returns our end of a new connection. The other process has its own as `connection`."""

    def connect(**options):
        address = serve(**options)
        remote.start(lambda listener, state: state.update(connection=listener.accept()))
        connection = dial(address, **options)
        remote.result()
        return connection

    return connect


@pytest.fixture
def connection(connect):
    return connect()


@pytest.fixture
def mirror(connection, remote):
    """A connection whose peer returns each message."""

    @remote.start
    def reflect(connection):
        while type(parts := outcome(connection.recv_parts)) is list:
            connection.send_parts(parts)

    yield connection
    connection.abort()
    remote.result()


@pytest.fixture(params=["array", "tensor"] if WITH_TORCH else ["array"])
def make(request):
    """Makes a NumPy array or a PyTorch tensor from a shape, a dtype's name and a seed."""
    return getattr(importlib.import_module("tests.contract.values"), request.param)


@pytest.fixture
def large():
    """A size that takes several pieces on every link."""
    return (2 << 20) + 12345 if GUEST else (40 << 20) + 12345
