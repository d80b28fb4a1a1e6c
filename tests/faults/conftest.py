import pytest

from tests.faults import kit
from tests.faults.puppet import Puppet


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
