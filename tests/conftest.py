"""With FERRULE_NO_SKIPS set, as in CI, a test that would be skipped fails."""

import os

import pytest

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
