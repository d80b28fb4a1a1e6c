"""Our packets against captures of UCX 1.13.1 and 1.22.0."""

import contextlib
import random

import pytest

from ferrule._base.errors import ProtocolError
from ferrule.compat.ucx import _frames as frames
from ferrule.compat.ucx._frames import Sockaddr

LOOPBACK = "127.0.0.1"
CAPTURES = {
    "78563412bebafeca": frames.Magic(),
    "20 1d000000 01000000 00 0000000000000000 0200 4e20 7f000001 0000000000000000": (
        frames.Request(Sockaddr.of(LOOPBACK, 20000), 0)
    ),
    "20 1d000000 01000000 01 8877665544332211 0200 4e31 7f000001 0000000000000000": (
        frames.Request.for_endpoint(Sockaddr.of(LOOPBACK, 20017), 0x1122334455667788)
    ),
    "20 29000000 01000000 00 0000000000000000 0a00 4e34 00000000"
    "00000000000000000000000000000001 00000000": frames.Request(Sockaddr.of("::1", 20020), 0),
    "20 04000000 02000000": frames.Signal.ACK,
    "20 04000000 03000000": frames.Signal.ACK_WITH_REQUEST,
    "20 04000000 04000000": frames.Signal.FIN,
    "05 02000000 6869": frames.Message(5, b"hi"),
    "05 0a000000 0102030405060708 6869": frames.Message(5, bytes(range(1, 9)) + b"hi"),
    "23 00000000": frames.Keepalive(),
    "21 14000000 0000000000000000 0000000000000000 00000000": frames.Flush(0),
    "22 04000000 4d000000": frames.Flushed(77),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_frame_equals_its_capture(capture):
    frame, data = CAPTURES[capture], bytes.fromhex(capture)
    assert frames.pack(frame) == data
    parser = frames.Parser(expect_magic=isinstance(frame, frames.Magic))
    for byte in data:
        assert parser.next_frame() is None
        parser.feed(bytes([byte]))
    parsed = parser.next_frame()
    assert (type(parsed), parsed) == (type(frame), frame)


def test_connection_manager_messages_equal_their_captures():
    assert frames.pack_sockcm(b"cli") == bytes.fromhex("0300000000000000 00 00000000000000 636c69")
    assert frames.pack_sockcm() == bytes(16)
    rejected = frames.pack_sockcm(status=frames.SOCKCM_REJECTED)
    assert rejected == bytes.fromhex("0000000000000000 e9 00000000000000")


def test_addresses_equal_their_captures():
    assert frames.pack_iface(Sockaddr.of(LOOPBACK, 20000)).hex() == "4e20"
    assert frames.pack_endpoint(Sockaddr.of(LOOPBACK, 20017), 3).hex() == "4e310300000000000000"
    assert frames.pack_device(Sockaddr.of("10.1.2.3", 1), None).hex() == "00020a010203"
    loopback = frames.loopback_id("00000001-0002-0003-0400-050000000000", 0xF0000158)
    device = frames.pack_device(Sockaddr.of(LOOPBACK, 1), loopback)
    assert device == bytes.fromhex("01 02 0104050002000380 580100f000000000")
    for form in (device, device[:14]):
        assert frames.parse_iface(form, b"\x4e\x20") == Sockaddr.of(LOOPBACK, 20000)


def test_the_first_network_namespace_is_left_out_of_the_address():
    loopback = frames.loopback_id("00000001-0002-8003-0000-000000000000", 0xF0000080)
    assert loopback == bytes.fromhex("0100000002000300") + bytes(8)


def test_addresses_are_ordered_by_family_then_host_then_port():
    ordered = [("9.0.0.2", 255), ("9.0.0.2", 256), ("10.0.0.1", 1), ("::1", 1)]
    ranks = [Sockaddr.of(*pair).rank for pair in ordered]
    assert ranks == sorted(set(ranks))


@pytest.mark.parametrize(
    ("device", "iface"),
    [("", "4e20"), ("00027f0000", "4e20"), ("00077f000001", "4e20"), ("01020000", "4e20")]
    + [("00027f000001", iface) for iface in ("", "4e", "0000", "4e2000")],
)
def test_a_malformed_address_is_refused(device, iface):
    with pytest.raises(ValueError, match="address"):
        frames.parse_iface(bytes.fromhex(device), bytes.fromhex(iface))


def test_a_damaged_stream_gives_frames_or_a_protocol_error():
    chance = random.Random(4)
    stream = b"".join(map(bytes.fromhex, CAPTURES))
    whole = 0
    for _ in range(2000):
        damaged = bytearray(stream)
        damaged[chance.randrange(len(stream))] = chance.randrange(256)
        parser = frames.Parser(expect_magic=True)
        parser.feed(damaged)
        with contextlib.suppress(ProtocolError):
            again = b"".join(map(frames.pack, iter(parser.next_frame, None)))
            whole += again == damaged
    assert 500 < whole < 2000
