"""libfabric's XRC layout, and its state machine on every order of events."""

import itertools

import pytest

from ferrule._base.errors import ProtocolError, Rejected
from ferrule.compat.libfabric._xrc import protocol as xrc
from ferrule.compat.libfabric._xrc.protocol import (
    Action,
    Answer,
    Answers,
    Event,
    Fields,
    Machine,
    State,
    XrcHeader,
)

ASKED = Fields(False, 0x1234, 0x0A0B0C, 0x010203, 0xF1F2F3F4)
REPORTS = (Action.REPORT_SUCCESS, Action.REPORT_FAILURE)
UP, REQUEST, BOTH_UP = Event.ORIGINAL_UP, Event.RECIPROCAL_ASKED, Event.RECIPROCAL_UP


def expected_report(start, events):
    """From the promise alone: both halves must be up before anything goes wrong."""
    needed = {UP, REQUEST} if start is State.DIALING else {UP}
    for event in events:
        if event is BOTH_UP and not needed:
            return [Action.REPORT_SUCCESS]
        if event is Event.FAILURE or (event is Event.RELEASED and needed):
            return [Action.REPORT_FAILURE]
        needed.discard(event)
    return []


@pytest.mark.parametrize("start", [State.DIALING, State.ACCEPTING])
def test_every_order_of_events_reports_once_and_answers_each_request(start):
    rows = set()
    for events in itertools.product(Event, repeat=6):
        machine, actions = Machine(start), []
        for event in events:
            rows.add((machine.state, event))
            actions.append(machine.handle(event))
        assert [action for action in actions if action in REPORTS] == expected_report(start, events)
        second_half = Action.ACCEPT_REQUEST if start is State.DIALING else Action.DIAL_BACK
        assert actions.count(second_half) <= 1
        if second_half in actions:
            assert UP in events[: actions.index(second_half) + 1]
        if Action.REPORT_SUCCESS in actions:
            assert second_half in actions
        answers = [a for a, event in zip(actions, events, strict=True) if event is REQUEST]
        assert set(answers[start is State.DIALING :]) <= {Action.REFUSE_REQUEST}
        assert set(answers) <= {Action.HOLD_REQUEST, Action.ACCEPT_REQUEST, Action.REFUSE_REQUEST}
    assert len(rows) == len(Event) * (6 if start is State.DIALING else 4)


def test_request_accept_and_reject_have_the_bytes_of_version_2():
    request = bytes.fromhex("02 00 1234 000a0b0c 00010203 f1f2f3f4 02") + b"hi"
    assert XrcHeader(ASKED).pack(b"hi") == request
    assert XrcHeader().unpack(request.ljust(56, b"\0"), "peer") == b"hi"
    accept = bytes.fromhex("02 00 1234 00000000 00000009 f1f2f3f4 00")
    assert XrcHeader(ASKED.answer(9)).pack(b"") == accept
    reject = bytes.fromhex("02 00 1234 00000000 00000000 f1f2f3f4 02") + b"no"
    assert XrcHeader(ASKED.answer()).pack_reject(b"no") == reject
    refusal = XrcHeader(ASKED).refusal(reject, "peer")
    assert (type(refusal), refusal.private_data) == (Rejected, b"no")
    assert XrcHeader.room == (39, 39, 39)


def test_reciprocal_request_of_libfabric_needs_no_length_byte():
    raw = ASKED._replace(reciprocal=True).pack()
    assert raw[1] == 1
    assert XrcHeader().unpack(raw, "peer") == b""


@pytest.mark.parametrize(
    ("raw", "words"),
    [
        (ASKED.pack()[:15], "too few"),
        (b"\x01" + ASKED.pack()[1:], "version 2"),
        (ASKED.pack() + b"\x28" + bytes(39), "claims 40 bytes"),
        (ASKED._replace(reciprocal=2).pack(), "no sense"),
        (ASKED._replace(target=1 << 24).pack(), "no sense"),
    ],
)
def test_wrong_version_or_length_is_refused_in_any_message(raw, words):
    for header in (XrcHeader(), XrcHeader(ASKED)):
        with pytest.raises(ProtocolError, match=words):
            header.unpack(raw, "peer")
    refusal = XrcHeader(ASKED).refusal(raw, "peer")
    assert type(refusal) is ProtocolError and words in str(refusal)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (None, ASKED._replace(port=0)),
        (None, ASKED._replace(queue=0)),
        (ASKED, ASKED._replace(tag=1)),
        (ASKED, ASKED._replace(reciprocal=True)),
    ],
)
def test_fields_that_cannot_be_used_are_refused(ours, theirs):
    with pytest.raises(ProtocolError):
        XrcHeader(ours).unpack(theirs.pack(), "peer")


def test_answers_are_kept_for_their_own_request_and_within_bounds():
    answers, answer = Answers(), Answer(b"data", 7)
    answers.keep("host", ASKED, answer, now=0)
    assert answers.find("host", ASKED, now=100) == answer
    assert answers.find("host", ASKED, now=xrc.ANSWER_LIFETIME) is None
    assert answers.find("other", ASKED, now=0) is None
    for tag in range(xrc.ANSWERS_KEPT):
        assert answers.find("host", ASKED._replace(tag=tag), now=0) is None
        answers.keep("host", ASKED._replace(tag=tag), answer, now=0)
    assert answers.find("host", ASKED, now=0) is None
