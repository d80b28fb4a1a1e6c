"""A failure never looks like the end of the data, and the peer is told no more than its type."""

import asyncio

import pytest

import ferrule
from tests.contract.fronts import payload


def read_to_the_end(connection):
    messages = []
    try:
        while True:
            messages.append(connection.recv(timeout=30))
    except ferrule.Error as error:
        return messages, type(error).__name__, getattr(error, "reason", None), str(error)


@pytest.mark.parametrize(
    "error, reason",
    [
        (ValueError("hunter2"), "ValueError"),
        (TimeoutError("hunter2"), "TimeoutError"),
        (ferrule.PeerLost("hunter2", reason="hunter2"), "PeerLost"),
        (KeyboardInterrupt(), "KeyboardInterrupt"),
        (asyncio.CancelledError(), "CancelledError"),
        (SystemExit(3), "SystemExit"),
        (SystemExit("hunter2"), "SystemExit"),
        (SystemExit(0), None),
        (SystemExit(), None),
        (GeneratorExit(), None),
        (ferrule.Closed("another connection"), None),
    ],
    ids=repr,
)
def test_leaving_with_by_an_exception(connection, remote, error, reason):
    with pytest.raises(type(error)), connection:
        connection.send(b"one")
        connection.isend(payload(300_000))
        raise error
    assert connection.closed
    messages, kind, told, text = remote.call(read_to_the_end)
    assert messages == [b"one", payload(300_000)]
    assert (kind, told) == ("PeerLost" if reason else "Closed", reason)
    assert "hunter2" not in text


@pytest.mark.parametrize(
    "given, reason",
    [
        ("", ""),
        ("disk full", "disk full"),
        ("naïve \N{SNOWMAN} %s %n\0\n\x1b[2J", "naïve \N{SNOWMAN} %s %n\0\n\x1b[2J"),
        ("lone \udc80", "lone ?"),
        ("\N{SNOWMAN}" * 100_000, "\N{SNOWMAN}" * 341),
    ],
    ids=["none", "plain", "odd", "surrogate", "long"],
)
def test_abort_gives_its_reason(connection, remote, given, reason):
    with pytest.raises(TypeError, match="string"):
        connection.abort(b"bytes")
    connection.send(b"before")
    connection.abort(given)
    connection.abort("only the first counts")
    messages, kind, told, text = remote.call(read_to_the_end)
    assert (messages, kind, told) == ([b"before"], "PeerLost", reason)
    assert text.isprintable()


def test_reason_gets_past_a_transfer_and_a_peer_that_is_sending(connection, remote, large):
    @remote.start
    def reason(connection):
        try:
            while True:
                connection.send(bytes(50_000), timeout=30)
        except ferrule.PeerLost as error:
            return error.reason

    connection.recv()
    connection.isend(bytes(large))
    connection.abort("enough")
    assert reason.result() == "enough"


def test_close_raises_a_failure_that_nothing_else_has(connection, remote):
    with remote.stopped():
        connection.send(b"never confirmed")
        remote.process.kill()
    remote.process.wait()
    with pytest.raises(ferrule.PeerLost):
        connection.close()
    connection.close()
