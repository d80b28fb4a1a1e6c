"""With FERRULE_NO_SKIPS set, as in CI, a test that would be skipped fails."""

import os
import threading

import pytest

from ferrule._runtime.reactor import get_reactor

ALLOWED_SKIP = "needs XRC hardware"

# A developer's own settings would change the defaults under test.
for variable in "FERRULE_SECRET", "FERRULE_TRANSPORTS":
    os.environ.pop(variable, None)


def forbid_skip(report):
    skipped = report.skipped and ALLOWED_SKIP not in str(report.longrepr)
    if skipped and os.environ.get("FERRULE_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipping is forbidden here: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip((yield))


class SettledLog(pytest.LogCaptureFixture):
    """ferrule's records are handled on a thread of their own, so reading waits for that."""

    @property
    def records(self):
        self.settle()
        return super().records

    @property
    def text(self):
        self.settle()
        return super().text

    def settle(self):
        handled = threading.Event()
        get_reactor().defer(handled.set)
        assert handled.wait(60), "the log is stuck"


@pytest.fixture
def caplog(caplog):
    caplog.__class__ = SettledLog
    return caplog
