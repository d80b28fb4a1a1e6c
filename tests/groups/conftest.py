import pytest

from tests.faults.kit import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=["blocking", "asyncio"])
def front(request):
    return request.param


@pytest.fixture(autouse=True)
def no_internal_errors(caplog):
    yield
    caplog.settle()
    assert not [record for record in caplog.get_records("call") if record.exc_info]
