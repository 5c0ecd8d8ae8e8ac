"""`timeout` is for silence, so it does not end an upload that is only slow."""

import time

import pytest

from tests.storage.support import filesystem, noise

pytestmark = pytest.mark.xdist_group("emulators")


@pytest.mark.parametrize("size", [300_000, 9_000_000])
def test_a_part_may_take_longer_than_the_timeout(s3, proxy, size):
    """The client cannot tell a store that answers late from a part that is still on its way."""
    proxy.fault = lambda request: time.sleep(2.5) if request.command == "PUT" else None
    with filesystem(s3.storage(proxy.port, timeout=2, retries=0))._write(f"{s3.url}/a") as out:
        out.write(noise(size))
    assert filesystem(s3.storage()).file(f"{s3.url}/a").read(0, size) == noise(size)


def test_a_store_that_is_silent_after_a_small_upload_is_given_up_on(s3, proxy):
    proxy.fault = lambda request: "stall"
    files = filesystem(s3.storage(proxy.port, timeout=0.2, retries=0))
    with pytest.raises(OSError, match="TimedOut"), files._write(f"{s3.url}/a") as out:
        out.write(b"a")
