"""Private-data headers and fabric addresses."""

import random

import pytest

from ferrule._base.errors import PeerLost, ProtocolError, Rejected
from ferrule._protocol.rdma_headers import CONNECTION_ROOM, Busy, FerruleHeader
from ferrule._transports.rdma.fabric_address import fabric_address
from ferrule._transports.rdma.ucx_header import UcxHeader
from ferrule.compat.libfabric._header import LibfabricHeader

FERRULE = FerruleHeader(8 << 30, 0)
HEADERS = [LibfabricHeader(), UcxHeader(), FERRULE]
GID = bytes.fromhex("fe80000000000001 0002c90300a1b2c3")


@pytest.mark.parametrize("header", HEADERS)
def test_every_size_survives_the_padding(header):
    for size in range(header.room.connect + 1):
        raw = header.pack(bytes(size))
        assert len(raw) <= CONNECTION_ROOM.connect
        assert header.unpack(raw.ljust(56, b"\0"), "peer") == header.unpack(raw, "peer")
        assert header.unpack(raw, "peer") == bytes(size)
    for size in range(header.room.reject + 1):
        refusal = header.refusal(header.pack_reject(b"x" * size).ljust(148, b"\0"), "peer")
        assert isinstance(refusal, Rejected) and refusal.private_data == b"x" * size


@pytest.mark.parametrize("header", HEADERS)
def test_length_that_claims_more_than_arrived_is_a_protocol_error(header):
    with pytest.raises(ProtocolError, match="claims 5 bytes of private data but 4 arrived"):
        header.unpack(header.pack(b"12345")[:-1], "peer")
    assert isinstance(header.refusal(header.pack_reject(b"12345")[:-1], "peer"), ProtocolError)


@pytest.mark.parametrize("header", HEADERS)
def test_any_bytes_give_a_payload_or_a_clear_error(header):
    rng = random.Random(1)
    for _ in range(2000):
        raw = header.pack(b"")[: rng.randrange(17)] + rng.randbytes(rng.randrange(57))
        assert isinstance(header.refusal(raw, "peer"), OSError)
        try:
            assert header.unpack(raw, "peer") in raw
        except (ProtocolError, PeerLost, Rejected) as error:
            assert "peer" in str(error)


def test_foreign_layouts_are_those_of_ucx_and_libfabric():
    assert (UcxHeader().pack(b"hi"), UcxHeader().pack_reject(b"")) == (b"\2\0hi", b"\0\xe9")
    assert LibfabricHeader().pack(b"hi") == b"\2hi"
    assert (UcxHeader.room, LibfabricHeader.room) == ((54, 54, 54), (55, 55, 55))


def test_ucx_status_in_a_response_is_its_failure():
    with pytest.raises(PeerLost, match="status -25"):
        UcxHeader().unpack(b"\0\xe7", "peer")


def test_ferrule_header_carries_the_limits_clamped_down():
    assert FerruleHeader.limits(FERRULE.pack(b"")) == (8 << 30, 0)
    assert FerruleHeader.limits(FerruleHeader(2**63 - 1, 7).pack(b"")) == (2**40 - 1, 7)
    assert FERRULE.room.connect == 40


def test_ferrule_tells_a_rejection_from_a_death_a_full_backlog_and_another_version():
    assert isinstance(FERRULE.refusal(bytes(148), "peer"), PeerLost)
    assert isinstance(FERRULE.refusal(FERRULE.pack_busy(), "peer"), Busy)
    with pytest.raises(ProtocolError, match="version 3 and this side version 2"):
        FERRULE.unpack(b"\xfe\x52\x30" + FERRULE.pack(b"")[3:], "peer")


def test_fabric_address_has_three_forms():
    assert fabric_address(ethernet=True, routed=True, lid=0, gid=GID) == ("ethernet", GID, None)
    local = fabric_address(ethernet=False, routed=False, lid=7, gid=bytes(16))
    assert (*local, local.subnet_prefix) == ("infiniband-local", None, 7, None)
    far = fabric_address(ethernet=False, routed=True, lid=7, gid=GID)
    assert (far.form, far.lid) == ("infiniband-global", 7)
    assert (far.subnet_prefix, far.interface_id) == (0xFE80000000000001, 0x0002C90300A1B2C3)


@pytest.mark.parametrize(
    ("ethernet", "routed", "lid", "gid"),
    [(True, True, 0, bytes(16)), (False, False, 0, GID), (False, True, 0xC000, GID)],
)
def test_path_that_names_no_port_has_no_address(ethernet, routed, lid, gid):
    with pytest.raises(ValueError, match="path"):
        fabric_address(ethernet=ethernet, routed=routed, lid=lid, gid=gid)
