"""XRC's whole negotiation through the real connection manager, with stand-ins for its objects."""

import asyncio
import contextlib
import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ferrule
from ferrule._base.operation import Operation
from ferrule._progress.waiting import finish
from ferrule._runtime.tasks import outcome
from ferrule._transports.rdma import endpoints, verbs, xrc
from ferrule._transports.rdma.rdmacm import PortSpace
from ferrule.compat import libfabric
from ferrule.compat.libfabric import aio
from ferrule.compat.libfabric._xrc import inboxes, negotiation, sharing
from ferrule.compat.libfabric._xrc.protocol import Fields
from tests.rdma import xrc_checks
from tests.rdma.guest import sidr_support
from tests.rdma.guest import xrc_stand_ins as stand_ins
from tests.rdma.guest.sidr_support import ask_bare, losing, open_ids, packets_dropped
from tests.rdma.guest.support import (
    PATIENCE,
    PROVIDER,
    SCRATCH,
    A,
    B,
    call,
    eventually,
    kernel_resources,
    shell,
    spare_device,
)
from tests.rdma.harness import ROOT

no_id_left = sidr_support.no_id_left
pytestmark = pytest.mark.usefixtures("no_id_left")
rxe = pytest.mark.provider("rxe")
OPTIONS = {"xrc": True, "handshake_timeout": PATIENCE, "receive_depth": 4}


class Stage:
    """A listener at A, clients from B, and every request that the kernel brings to either."""

    def __init__(self, stack, monkeypatch):
        def take_request(endpoint, report):
            self.requests.append((endpoint.machine.port_space, report))
            real(endpoint, report)

        real, self.requests, self._stack = endpoints.Endpoint.take_request, [], stack
        monkeypatch.setattr(endpoints.Endpoint, "take_request", take_request)
        self.pool = stack.enter_context(ThreadPoolExecutor())
        self.listener = self.keep(libfabric.listen((A, 0), **OPTIONS))

    def keep(self, resource):
        self._stack.callback(resource.close)
        return resource

    def dial(self, data=b"", listener=None, **options):
        address, options = (listener or self.listener).address, {**OPTIONS, **options}
        options = {"private_data": data, "source": B, "timeout": PATIENCE, **options}
        return self.pool.submit(lambda: self.keep(libfabric.connect(address, **options)))

    def next_request(self):
        return self.listener.next_request(timeout=PATIENCE)

    def pair(self, listener=None):
        client = self.dial(listener=listener)
        server = self.keep((listener or self.listener).accept(timeout=PATIENCE))
        return client.result(), server

    def asked(self):
        return [(space, Fields.unpack(report.data, "")) for space, report in self.requests]


@pytest.fixture
def imitated(monkeypatch, tmp_path):
    monkeypatch.setenv(sharing.DOMAIN_VARIABLE, str(tmp_path / "domain"))
    monkeypatch.setattr(sharing, "SHARING_PATIENCE", PATIENCE)
    monkeypatch.setattr(inboxes, "SWEEP_INTERVAL", 0.05)
    for name in ("supports", "XrcDomain", "ReceiveQueue", "SendingPair", "TargetPair"):
        monkeypatch.setattr(xrc, name, getattr(stand_ins, name))
    yield
    kinds = stand_ins.domains, stand_ins.senders, stand_ins.targets, stand_ins.queues
    eventually(lambda: not any(kinds))


@pytest.fixture
def stage(imitated, monkeypatch):
    with contextlib.ExitStack() as stack:
        yield Stage(stack, monkeypatch)


@rxe
@pytest.mark.timeout(400)
def test_real_bindings_carry_messages_to_the_right_connection(tmp_path):
    preload = f"{os.environ.get('LD_PRELOAD', '')} {SCRATCH}/xrc_on_rc.so"
    settings = {"LD_PRELOAD": preload, sharing.DOMAIN_VARIABLE: str(tmp_path / "domain")}
    command = [sys.executable, "-m", "tests.rdma.guest.xrc_data_path"]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert re.search(r"[1-9]\d* sends, 0 objects left", run.stderr)


def test_device_without_xrc_is_named():
    with pytest.raises(ferrule.TransportUnavailable, match=f"{PROVIDER}0 cannot make XRC"):
        libfabric.listen((A, 0), xrc=True)
    with pytest.raises(ferrule.TransportUnavailable, match=f"{PROVIDER}1 cannot make XRC"):
        libfabric.connect((A, 9), source=B, xrc=True)


@rxe
def test_kernel_refusing_the_real_domain_is_reported(monkeypatch, tmp_path):
    monkeypatch.setenv(sharing.DOMAIN_VARIABLE, str(tmp_path / "domain"))
    monkeypatch.setattr(xrc, "supports", stand_ins.supports)
    with pytest.raises(ferrule.TransportUnavailable, match=r"domain of rxe1.*not supported"):
        libfabric.connect((A, 9), source=B, xrc=True)


def test_receives_cannot_be_shared_with_xrc():
    with pytest.raises(ValueError, match="shared_receive_queue"):
        libfabric.listen((A, 0), xrc=True, shared_receive_queue=True)


def test_kernel_refusing_a_real_sending_pair_leaves_nothing():
    with contextlib.closing(verbs.Domain(verbs.Device(f"{PROVIDER}0"))) as domain:
        before = kernel_resources()
        with pytest.raises(OSError, match="ibv_create_qp_ex"):
            xrc.SendingPair(domain, 4)
        assert kernel_resources()["cq"] <= before["cq"]


@rxe
def test_original_and_reciprocal_make_one_connection(stage):
    ids, dialing = open_ids(), stage.dial(b"q" * 39)
    request = stage.next_request()
    assert request.private_data == b"q" * 39
    with pytest.raises(ferrule.MessageTooLarge):
        request.accept(bytes(40))
    server, client = stage.keep(request.accept(b"a" * 39, timeout=PATIENCE)), dialing.result()
    assert client.private_data == b"a" * 39
    assert (client.peer_address, server.peer_address) == (
        server.local_address,
        client.local_address,
    )
    ours, theirs = client.xrc_numbers(), server.xrc_numbers()
    (_, original), _ = stage.asked()
    assert stage.asked() == [
        (PortSpace.TCP, (False, original.port, 0, ours.queue, original.tag)),
        (PortSpace.TCP, (True, stage.listener.address.port, 0, theirs.queue, original.tag)),
    ]
    said = [(report.parameters.srq, report.parameters.qp_num) for _, report in stage.requests]
    assert said == [(1, ours.sending_pair), (1, theirs.sending_pair)]
    xrc_checks.exchange(client, server)
    # Two where the client listened for the reciprocal, and one at each end to watch its device.
    eventually(lambda: open_ids() == ids + 4)
    with pytest.raises(TimeoutError):
        stage.listener.next_request(timeout=0)


@rxe
def test_further_connections_to_a_host_share_its_queue_pair_by_sidr(stage):
    first = stage.pair()
    second = stage.pair(stage.keep(libfabric.listen((A, 0), **OPTIONS)))
    targets = [(PortSpace.UDP, side.xrc_numbers().peer_target) for side in first]
    assert [(space, fields.target) for space, fields in stage.asked()[2:]] == targets
    assert (len(stand_ins.senders), len(stand_ins.targets)) == (2, 2)
    xrc_checks.share_and_outlive(first, second)


@rxe
def test_connections_dialed_at_once_wait_for_one_queue_pair(stage):
    clients = [stage.dial() for _ in range(3)]
    for _ in clients:
        stage.keep(stage.listener.accept(timeout=PATIENCE))
    assert len({client.result().xrc_numbers().sending_pair for client in clients}) == 1


@rxe
def test_unanswered_request_does_not_hold_up_the_next_for_ever(stage, monkeypatch):
    monkeypatch.setattr(sharing, "SHARING_PATIENCE", 0.05)
    first, held = stage.dial(), stage.next_request()
    xrc_checks.exchange(*stage.pair())
    server = stage.keep(held.accept(timeout=PATIENCE))
    xrc_checks.exchange(first.result(), server)


@rxe
def test_reject_carries_its_data_and_the_next_request_takes_over(stage):
    def rejects(dialing):
        stage.next_request().reject(b"n" * 39)
        assert dialing.exception().private_data == b"n" * 39

    rejected = stage.dial()
    eventually(lambda: stage.requests)
    waiting = stage.dial()
    eventually(lambda: len(stand_ins.queues) == 2)
    rejects(rejected)
    server = stage.keep(stage.listener.accept(timeout=PATIENCE))
    rejects(stage.dial())
    assert [space.name for space, _ in stage.requests] == ["TCP", "TCP", "TCP", "UDP"]
    xrc_checks.exchange(waiting.result(), server)


@rxe
def test_lost_reply_lets_the_reciprocal_come_first_and_is_repeated(stage, monkeypatch, caplog):
    async def dial_back(setup):
        await outcome(mended)
        await real(setup)

    stage.pair()
    real, mended = negotiation.Negotiation._dial_back, Operation()
    monkeypatch.setattr(negotiation.Negotiation, "_dial_back", dial_back)
    caplog.set_level(logging.DEBUG, "ferrule")
    dialing, request = stage.dial(), stage.next_request()
    with losing(100, "veth0"):
        accepting = stage.pool.submit(request.accept, b"once", timeout=PATIENCE)
        eventually(lambda: "to DIALING_BACK" in caplog.text and packets_dropped("veth0"))
        call(setattr, stage.listener._listener.gate.shared, "on_request", (repeats := []).append)
    mended.succeed(None)
    eventually(lambda: repeats and "from DIALING to DIALING_ASKED" in caplog.text)
    assert not dialing.done() and not accepting.done()
    call(stage.listener._listener.gate.on_request, repeats[0])
    server, client = stage.keep(accepting.result()), dialing.result()
    assert client.private_data == b"once"
    xrc_checks.exchange(client, server)
    with pytest.raises(TimeoutError):
        stage.listener.next_request(timeout=0)


@rxe
def test_repeated_requests_get_the_same_answers(stage):
    client, _ = stage.pair()
    _, server = stage.pair()
    (_, original), (_, reciprocal) = stage.asked()[2:]
    accept = original.answer(server.xrc_numbers().queue).pack()
    assert ask_bare(stage.listener.address, original.pack()) == accept.ljust(136, b"\0")
    return_address = ferrule.Address(B, original.port)
    accept = reciprocal.answer(original.queue).pack()
    assert ask_bare(return_address, reciprocal.pack(), source=A) == accept.ljust(136, b"\0")
    asked = Fields(False, 9, client.xrc_numbers().peer_target, 5, 77)
    first = stage.pool.submit(ask_bare, stage.listener.address, asked.pack())
    stage.next_request().reject(b"no")
    first.exception()
    for attempt in (first, stage.pool.submit(ask_bare, stage.listener.address, asked.pack())):
        assert attempt.exception().private_data.rstrip(b"\0") == asked.answer().pack() + b"\2no"
    with pytest.raises(TimeoutError):
        stage.listener.next_request(timeout=0)


@rxe
def test_requests_that_cannot_be_met_never_reach_the_application(stage):
    client, _ = stage.pair()
    good = Fields(False, 9, client.xrc_numbers().peer_target, 5, 77)
    for data in (
        b"\1" + good.pack()[1:],
        good.pack() + b"\xff",
        good._replace(target=0).pack(),
        good._replace(target=0xABCDEF).pack(),
        good._replace(reciprocal=True).pack(),  # nobody waits for this tag
    ):
        with pytest.raises(ferrule.Rejected):
            ask_bare(stage.listener.address, data)
    with pytest.raises(TimeoutError):
        stage.listener.next_request(timeout=0)


@rxe
def test_target_that_has_gone_is_replaced_by_a_new_pair(stage):
    old, server = stage.pair()
    server.close()
    client, server = stage.pair()
    assert client.xrc_numbers().sending_pair != old.xrc_numbers().sending_pair
    xrc_checks.exchange(client, server)


@rxe
def test_xrc_and_plain_endpoints_refuse_each_other(stage):
    with pytest.raises(ferrule.Rejected):
        libfabric.connect(stage.listener.address, source=B, private_data=b"hi", timeout=PATIENCE)
    plain = stage.keep(libfabric.listen((A, 0), handshake_timeout=PATIENCE))
    dialing = stage.dial(listener=plain)
    with pytest.raises(ferrule.PeerLost):
        plain.next_request(timeout=PATIENCE).accept(timeout=PATIENCE)
    with pytest.raises(ferrule.ProtocolError, match="both sides need XRC"):
        dialing.result()
    dialing = stage.dial(listener=plain, xrc=False)
    stage.keep(plain.accept(timeout=PATIENCE))
    with pytest.raises(ferrule.Error, match="is not XRC"):
        dialing.result().xrc_numbers()


@rxe
def test_half_a_connection_is_never_reported(stage, monkeypatch):
    async def never(setup):
        await outcome(Operation())

    with monkeypatch.context() as patch:
        patch.setattr(negotiation.Negotiation, "_dial_back", never)
        dialing = stage.dial(handshake_timeout=0.2)
        accepting = stage.next_request()._start_accept(b"")
        with pytest.raises(ferrule.PeerLost, match="waiting for the reciprocal"):
            dialing.result()
        with pytest.raises((TimeoutError, ferrule.PeerLost)):
            finish(accepting, 0)
    monkeypatch.setattr(
        negotiation.Negotiation, "reciprocal_asked", lambda _, asked: asked.reject()
    )
    dialing = stage.dial()
    with pytest.raises(ferrule.PeerLost, match="has given up"):
        stage.next_request().accept(timeout=PATIENCE)
    with pytest.raises(ferrule.PeerLost, match="halfway"):
        dialing.result()


@rxe
def test_failure_of_the_shared_pair_ends_every_connection_on_it(stage):
    (first, _), (second, _) = stage.pair(), stage.pair()
    call(first._inner._sending.pair.halt)
    first.send(b"lost")
    for connection in (first, second):
        with pytest.raises(ferrule.PeerLost, match="every connection on it"):
            connection.recv(timeout=PATIENCE)
    xrc_checks.exchange(*stage.pair())


@rxe
def test_xrc_works_from_asyncio(imitated):
    async def main():
        async with await aio.listen((A, 0), **OPTIONS) as listener:
            dialing = aio.connect(listener.address, source=B, **OPTIONS)
            client, server = await asyncio.gather(dialing, listener.accept())
            async with client, server:
                await client.send(b"ping")
                assert await server.recv() == b"ping"
                assert client.xrc_numbers().peer_queue == server.xrc_numbers().queue

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@rxe
def test_example_in_the_manual_runs(imitated):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/xrc.md").read_text(), re.DOTALL)
    exec(example, {"HOST": A})


@rxe
def test_removed_device_ends_its_connections(imitated):
    with spare_device() as (name, host), ThreadPoolExecutor() as pool:
        with libfabric.listen((host, 0), **OPTIONS) as listener:
            accepting = pool.submit(listener.accept, timeout=PATIENCE)
            ends = libfabric.connect(listener.address, source=host, **OPTIONS), accepting.result()
        shell(f"rdma link delete {name}")
        for end in ends:
            with pytest.raises(ferrule.PeerLost, match="has gone"):
                end.recv(timeout=PATIENCE)
