"""A peer of wire version 1 over rdma://, played by a plain connection."""

import logging

import pytest

import ferrule
from ferrule.compat import verbs
from tests.faults.kit import background
from tests.rdma.guest.support import PATIENCE, A

OLD_REQUEST = bytes.fromhex("fe52 10 00 000200000000 000004000000")
OLD_REJECT = bytes.fromhex("fe52 11 00 000200000000 000004000000")
BOTH = "speaks wire version 1 and this side version 2"


def test_client_of_version_1_is_rejected_with_our_version(caplog):
    with ferrule.listen(f"rdma://{A}:0") as listener:
        with pytest.raises(ferrule.Rejected) as caught:
            verbs.connect(listener.address, private_data=OLD_REQUEST)
        with pytest.raises(TimeoutError):
            listener.next_request(timeout=0)
    assert caught.value.private_data.startswith(b"\xfe\x52\x21")
    assert [each.levelno for each in caplog.records if BOTH in each.message] == [logging.WARNING]


def test_server_of_version_1_is_named_with_both_versions():
    with verbs.listen((A, 0)) as listener:
        dialing = background(ferrule.connect, f"rdma://{listener.address}")
        listener.next_request(timeout=PATIENCE).reject(OLD_REJECT)
        with pytest.raises(ferrule.ProtocolError, match=BOTH):
            dialing.result(PATIENCE)
