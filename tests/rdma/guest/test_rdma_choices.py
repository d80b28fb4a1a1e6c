"""What a client chooses: private data for its device, and a resolve timeout."""

import asyncio
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule import sidr
from ferrule._transports.rdma.endpoints import Endpoint
from ferrule.compat import libfabric, ucx, verbs
from ferrule.compat.verbs import aio
from tests.rdma.guest import sidr_support
from tests.rdma.guest.support import PATIENCE, A, B

no_id_left = sidr_support.no_id_left
pytestmark = [pytest.mark.provider("rxe"), pytest.mark.usefixtures("no_id_left")]
everything = pytest.mark.parametrize("module", [verbs, libfabric, ucx, sidr])


def ask(module, address, data, source=B, **options):
    if module is not sidr:
        return module.connect(address, private_data=data, source=source, **options)
    with sidr.Client(source=source, **options) as client:
        return client.request(address, data, timeout=PATIENCE)


@everything
def test_private_data_may_be_a_function_of_the_device(module):
    with module.listen(f"rdma://{A}:0") as listener, ThreadPoolExecutor() as pool:
        for source, device in (B, b"rxe1"), (A, b"rxe0"):
            asking = pool.submit(ask, module, listener.address, str.encode, source)
            request = listener.next_request(timeout=PATIENCE)
            assert request.private_data.rstrip(b"\0") == device
            request.reject()
            assert type(asking.exception()) is ferrule.Rejected
        for choose, error in (
            (lambda _: bytes(200), ferrule.MessageTooLarge),
            (lambda name: name, TypeError),
            ({}.__getitem__, KeyError),
            (sys.exit, ferrule.Error),
        ):
            with pytest.raises(error):
                ask(module, listener.address, choose)
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)


def test_function_for_the_private_data_may_itself_use_ferrule():
    def choose(name):
        with verbs.listen((B, 0)) as other:
            return b"%d" % other.address.port

    async def main():
        async with await aio.listen((A, 0)) as listener:
            dialing = aio.connect(listener.address, private_data=choose, source=B)
            client, server = await asyncio.gather(dialing, listener.accept())
            async with client, server:
                assert int(server.private_data.rstrip(b"\0"))

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@everything
def test_resolve_timeout_is_what_the_kernel_is_given(module, monkeypatch):
    def start_resolving(endpoint, resolve, timeouts):
        given.extend(timeouts)
        real(endpoint, resolve, timeouts)

    real, given = Endpoint._start_resolving, []
    monkeypatch.setattr(Endpoint, "_start_resolving", start_resolving)
    dial = functools.partial(ask, module, "rdma://203.0.113.77:9", b"")  # on the guest's cable
    with pytest.raises(ferrule.PeerLost, match=r"resolving the address.*timed out"):
        dial(resolve_timeout=0.07)
    assert sum(given) == 70
    with pytest.raises(ValueError, match="resolve_timeout"):
        dial(resolve_timeout=0)
