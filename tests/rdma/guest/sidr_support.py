"""What the tests of service-id requests share: a bare peer, packet loss, and counts of ids."""

import contextlib
import queue

import pytest

from ferrule._base.address import Address
from ferrule._protocol.rdma_headers import Header
from ferrule._runtime.reactor import get_reactor
from ferrule._transports.rdma import cm, sidr, starting
from ferrule._transports.rdma.manager import Manager
from ferrule._transports.rdma.rdmacm import PortSpace
from ferrule.sidr._protocol import SIDR_ROOM
from tests.rdma.guest.support import PATIENCE, A, B, call, eventually, netem, run, shell


class BareHeader(Header):
    room = SIDR_ROOM


class BareListener:
    """Shows each request's bytes as they came, and answers only when told to."""

    def __init__(self):
        self.requests, self._all = queue.Queue(), []
        self._passive = run(self._listen())
        self.address = self._passive.local_address

    async def _listen(self):
        passive = await sidr.listen(get_reactor(), Address(A, 0), BareHeader())
        passive.on_request = lambda request: (self._all.append(request), self.requests.put(request))
        return passive

    def next(self):
        return self.requests.get(timeout=PATIENCE)

    def reply(self, request, data):
        call(sidr.reply, request, data)

    def close(self):
        call(lambda: [holder.close() for holder in (self._passive, *self._all)])


@pytest.fixture
def bare():
    with contextlib.closing(BareListener()) as listener:
        yield listener


def ask_bare(address, data, source=B):
    """Sends these very bytes, and returns those of the acceptance."""

    async def ask(endpoint):
        with contextlib.closing(endpoint):
            return await endpoint.connect(data, cm.Parameters())

    reactor, source = get_reactor(), Address(source, 0)
    return run(starting.dial(reactor, address, source, BareHeader(), ask, port_space=PortSpace.UDP))


def open_ids():
    return call(lambda: len(get_reactor().service(Manager).owners))


@pytest.fixture
def no_id_left():
    before = open_ids()
    yield
    eventually(lambda: open_ids() <= before)


def losing(percent, *interfaces):
    return netem(f"loss {percent}% limit 100000", *interfaces)


def packets_dropped(interface):
    return int(shell(f"tc -s qdisc show dev {interface}").split("dropped ")[1].split(",")[0])
