import re
import subprocess

import pytest

from tests.rdma import harness


@pytest.fixture(scope="module")
def guests(request, tmp_path_factory):
    """One guest for each provider that was selected. They run side by side."""
    if package := harness.missing_package():
        pytest.skip(f"needs the Debian package {package}")
    scratch = tmp_path_factory.mktemp("guest")
    harness.prepare(scratch)
    running = {}
    for item in request.session.items:
        if item.module is request.module:
            provider = item.callspec.params["provider"]
            log = scratch / f"{provider}.log"
            with log.open("w") as output:
                arguments = ["-v", "--durations=10", *harness.SUITES]
                options = {"stdout": output, "stderr": subprocess.STDOUT}
                running[provider] = harness.start(provider, arguments, scratch, **options), log
    yield running
    for guest, _ in running.values():
        guest.terminate()
        guest.wait()


@pytest.mark.timeout(harness.TIME_LIMIT + 300)  # the first run fetches a kernel
@pytest.mark.parametrize("provider", ["rxe", "siw"])
def test_suites_pass_on_real_kernel_rdma(guests, provider):
    guest, log = guests[provider]
    status = guest.wait()
    output = log.read_text(errors="replace")
    print(output)
    if status:
        failures = re.findall(r"^(?:FAILED |ERROR |rdma-vm: ).*", output, re.MULTILINE)
        pytest.fail("\n".join([f"the guest exited with {status}", *failures]), pytrace=False)
    summary = re.findall(r"^=+ (.*) in [0-9.]+s", output, re.MULTILINE)[-1]
    assert "passed" in summary
    assert "skipped" not in summary
