"""The bytes of each frame of wire version 2, as sessions write them and take them."""

import numpy as np

from tests.protocol.sessions import (
    Accessing,
    Closing,
    Exposure,
    Flushing,
    Pair,
    Receiving,
    Sending,
)

KEY = bytes(range(16))


def word(number):
    return number.to_bytes(8, "little").hex()


def says(pair, side, *frames):
    """Checks all that the side has written, and lets its peer take that."""
    assert side.stream.outgoing.hex() == "".join(frames).replace(" ", "")
    pair.carry(side)
    pair.peer_of(side).progress()


def test_eager_flush_flushed_and_credit():
    with Pair(max_buffered=1000) as pair:
        Sending(pair.a, 0x0102, [b"hi"])
        Sending(pair.a, 3, [b"a", b"bc"], True)
        flushing = Flushing(pair.a)
        says(
            pair,
            pair.a,
            "01 000000 03000000 0201000000000000 6869 01",
            f"01 030000 14000000 {word(3)} {word(1)} {word(2)} 616263 01",
            f"0e 000000 00000000 {word(1)}",
        )
        assert Receiving(pair.b, 0x0102).collect() == b"hi"
        says(pair, pair.b, f"0f 000000 00000000 {word(1)}", f"08 000000 00000000 {word(386)}")
        assert flushing.status == "succeeded"


def test_announce_release_request_data_and_end():
    with Pair(max_buffered=400) as pair:
        Sending(pair.a, 0, [b""])
        Sending(pair.a, 7, [b"hi"])
        says(
            pair,
            pair.a,
            f"01 000000 01000000 {word(0)} 01",
            f"02 000000 18000000 {word(1)} {word(7)} {word(2)} {word(0)}",
            f"09 000000 00000000 {word(16)}",
        )
        receiving = Receiving(pair.b, 7)
        says(pair, pair.b, f"03 000000 08000000 {word(1)} {word(2)} 08 000000 00000000 {word(16)}")
        says(pair, pair.a, f"04 000000 02000000 {word(1)} 6869 07 000000 01000000 {word(1)} 01")
        assert receiving.collect() == b"hi"


def test_withdrawal():
    with Pair(max_buffered=0) as pair:
        Sending(pair.a, 7, [], True).cancel()
        announcement = f"02 010000 18000000 {word(1)} {word(7)} {word(0)} {word(0)}"
        says(pair, pair.a, announcement, f"07 000000 01000000 {word(1)} 00")


def test_read_and_read_done():
    with Pair(memory="one read") as pair:
        data = np.ones(70_000, "u1")
        Sending(pair.a, 7, [data])
        says(
            pair,
            pair.a,
            f"02 000000 18000000 {word(1)} {word(7)} {word(70_000)} {word(1)}",
            f"05 000000 18000000 {word(1)} {word(1)} {word(data.ctypes.data)} {word(70_000)}",
        )
        says(pair, pair.b, f"06 000000 10000000 {word(1)} {word(70_000)} {word(0)}")
        says(pair, pair.a, f"07 000000 01000000 {word(1)} 01")


def test_held_seek_miss_and_none_held():
    with Pair(max_buffered=0) as pair:
        for _ in range(1024):
            Sending(pair.a, 0, [b""])
        pair.settle()
        Sending(pair.a, 7, [b"hi"])
        says(pair, pair.a, f"0a 000000 00000000 {word(7)}")
        for tag in (8, 7):
            Receiving(pair.b, tag, "probe")
        says(pair, pair.b, f"0c 000000 00000000 {word(8)}", f"0c 000000 00000000 {word(7)}")
        says(
            pair,
            pair.a,
            f"0d 000000 00000000 {word(8)}",
            f"02 000000 18000000 {word(1025)} {word(7)} {word(2)} {word(2)}",
            f"0b 000000 00000000 {word(0)}",
        )


def test_get_put_and_outcome():
    with Pair() as pair:
        Exposure(pair.b, KEY, [bytearray(b"abcd")], True)
        Accessing(pair.a, KEY, [(3, 1), (0, 1)], bytearray(2))
        blocks = f"{word(3)} {word(1)} {word(0)} {word(1)}"
        says(pair, pair.a, f"13 000000 30000000 {word(1)} {KEY.hex()} {blocks}")
        says(
            pair,
            pair.b,
            "04 000000 02000000 0100000000000080 6461",
            f"15 000000 10000000 {word(1)} {word(0)} {word(0)}",
        )
        Accessing(pair.a, KEY, [(0, 1), (4, 1)], b"hi", True)
        says(
            pair,
            pair.a,
            f"14 000000 30000000 {word(2)} {KEY.hex()} {word(0)} {word(1)} {word(4)} {word(1)}",
            f"04 000000 02000000 {word(2)} 6869",
            f"07 000000 01000000 {word(2)} 01",
        )
        says(pair, pair.b, f"15 000000 10000000 {word(2)} {word(3)} {word(1)}")


def test_expose_and_revoke():
    with Pair(memory="one read") as pair:
        data = np.ones(5, "u1")
        exposure = Exposure(pair.a, KEY, [data], True)
        place = f"{word(data.ctypes.data)} {word(5)}"
        says(pair, pair.a, f"16 000000 30000000 {word(0)} {KEY.hex()} {word(1)} {word(1)} {place}")
        exposure.revoke()
        says(pair, pair.a, f"17 000000 10000000 {word(0)} {KEY.hex()}")
        assert exposure.status == "succeeded"


def test_ping_and_close():
    with Pair(silence_timeout=8) as pair:
        for now in (1, 2):
            pair.a.tick(now)
        says(pair, pair.a, f"12 000000 00000000 {word(1)}")
        says(pair, pair.b, f"12 000000 00000000 {word(0)}")
        Closing(pair.a)
        says(pair, pair.a, f"10 000000 00000000 {word(0)}")
        says(pair, pair.b, f"10 000000 00000000 {word(1)}")
        assert pair.a.is_over


def test_abort():
    with Pair() as pair:
        pair.a.abort(b"hi")
        says(pair, pair.a, f"11 000000 02000000 {word(0)} 6869")
        assert pair.b.ending[0] == "aborted"
