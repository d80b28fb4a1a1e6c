"""When the steward takes a channel over, with ticks that the test makes."""

import contextlib
from unittest import mock

import pytest

from ferrule._base.options import Options
from ferrule._progress.channel import Channel
from ferrule._progress.steward import Steward
from ferrule._transports.opening import Opened
from tests.protocol.sessions import fakes


@pytest.mark.parametrize("ticks_in_the_turn", [0, 1, 5])
def test_caller_has_a_whole_tick_to_come_back_however_long_its_turn_took(ticks_in_the_turn):
    link = fakes().FakeLink(1 << 20)
    with contextlib.closing(Steward(mock.Mock())) as steward:
        opened = Opened(link, "here", "there", b"", 1 << 20, 1 << 20, {})
        channel = Channel(opened, Options(), steward, mock.Mock())
        steward.admit(channel)
        link.during_peek = lambda: [steward.tick() for _ in range(ticks_in_the_turn)]
        channel.refresh()
        link.during_peek = None
        steward.tick()
        assert not link.armed
        steward.tick()
        assert link.armed
        channel.abort()
