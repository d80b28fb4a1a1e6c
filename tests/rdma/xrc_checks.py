"""What XRC connections must do, on hardware and on the stand-ins alike."""

PATIENCE = 60


def exchange(left, right):
    messages = [b"", b"small", bytes(range(256)) * 20, *(b"%d" % number for number in range(5))]
    for sender, receiver in ((left, right), (right, left)):
        assert sender.xrc_numbers().peer_queue == receiver.xrc_numbers().queue
        for message in messages:
            sender.send(message, timeout=PATIENCE)
        assert [receiver.recv(timeout=PATIENCE) for _ in messages] == messages


def share_and_outlive(first, second):
    """Two pairs of connections between the same hosts, of which the first made the queue pairs."""
    for older, newer in zip(first, second, strict=True):
        assert older.xrc_numbers()[:2] == newer.xrc_numbers()[:2]
    first[0].send(b"first")
    second[0].send(b"second")
    assert second[1].recv(timeout=PATIENCE) == b"second"
    assert first[1].recv(timeout=PATIENCE) == b"first"
    for connection in first:
        connection.close()
    exchange(*second)
