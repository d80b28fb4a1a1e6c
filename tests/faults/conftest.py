from pathlib import Path

import pytest

from tests.faults import kit
from tests.faults.puppet import Puppet


def pytest_collection_modifyitems(config, items):
    """The guest runs what is marked `on_rdma`, and of that only what takes a transport."""

    def belongs_here(item):
        if not kit.GUEST or item.path.parent != Path(__file__).parent:
            return True
        return item.get_closest_marker("on_rdma") and "transport" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not belongs_here(item)])
    items[:] = filter(belongs_here, items)


@pytest.fixture(params=kit.TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=kit.FRONTS)
def front_name(request):
    return request.param


@pytest.fixture
def front(front_name):
    return kit.front_named(front_name)


@pytest.fixture(autouse=True)
def bystander(request, caplog):
    """Every test here has a second connection, of its own kind, which must not notice."""
    given = getattr(getattr(request.node, "callspec", None), "params", {})
    front = kit.front_named(given.get("front_name", "blocking"))
    with kit.Bystander(*kit.pair(front, given.get("transport", "tcp"))):
        yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def peer():
    with Puppet() as puppet:
        yield puppet


@pytest.fixture(scope="session")
def lasting_peer():
    """For tests that leave the process as they found it, and so can spare starting one."""
    with Puppet() as puppet:
        yield puppet
