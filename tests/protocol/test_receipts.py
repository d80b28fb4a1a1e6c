"""How a link learns that the peer has read what it wrote."""

from tests.protocol.sessions import Pair

MiB = 1 << 20


def asked_for_a_receipt():
    """The second message asks about the first."""
    pair = Pair(window=64 * MiB)
    pair.a.link.pins = 1
    pair.a.isend(bytes(MiB), 0)
    first = pair.a.link.pinned
    pair.a.isend(bytes(100_000), 0)
    return pair, first


def test_nothing_is_unpinned_until_the_peer_has_read_it():
    pair, first = asked_for_a_receipt()
    for count, unpinned in (first, 0), (MiB, first):
        pair.carry(pair.a, count)
        pair.b.progress()
        pair.carry(pair.b, MiB)
        pair.a.progress()
        assert pair.a.link.unpinned == unpinned


def test_a_sender_that_never_waits_reads_receipts_but_no_message():
    pair, first = asked_for_a_receipt()
    pair.carry(pair.a, 2 * MiB)
    pair.b.progress()
    pair.b.isend(b"for later", 0)
    pair.carry(pair.b, MiB)
    pair.a.isend(bytes(100_000), 0)
    assert pair.a.link.unpinned == first
    assert pair.a.link.incoming.endswith(b"for later")


def test_no_receipt_leaves_while_there_is_more_to_read():
    pair, _ = asked_for_a_receipt()
    pair.a.isend(bytes(3 * MiB), 0)
    pair.a.progress()
    pair.carry(pair.a, 8 * MiB)
    while pair.b.link.incoming:
        assert not pair.b.link.outgoing
        pair.b.progress()
    pair.settle()
    assert pair.a.link.unpinned > 3 * MiB
