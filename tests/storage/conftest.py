import json
import os
import select
import shutil
import socket

import pytest

from tests.storage import emulators
from tests.storage.hub import running_hub
from tests.storage.proxy import Proxy


@pytest.fixture(autouse=True)
def no_default_credentials(monkeypatch, tmp_path_factory):
    """Hides the user's credentials, and points every metadata service at a socket that must stay silent."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("CLOUDSDK_CONFIG", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as tripwire:
        address = f"127.0.0.1:{tripwire.getsockname()[1]}"
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, address)
        for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
            monkeypatch.setenv(name, f"http://{address}")
        yield
        assert not select.select([tripwire], [], [], 0)[0], "a default credential chain was tried"


@pytest.fixture(autouse=True)
def short_pauses(limits):
    """No request is sent twice because the machine is busy, so tests can count them."""
    limits(first_retry_pause=0.001, watchdog_interval=0.02, least_seconds_to_resend=1000)


@pytest.fixture(scope="session")
def moto_port():
    with emulators.moto() as port:
        yield port


@pytest.fixture(scope="session")
def azurite_port():
    if not (shutil.which("node") and emulators.AZURITE.exists()):
        pytest.skip("Azurite is missing: install Node, then run scripts/install_emulators.sh")
    with emulators.azurite() as port:
        yield port


@pytest.fixture
def s3(moto_port):
    return emulators.S3Bucket(moto_port)


@pytest.fixture
def az(azurite_port, tmp_path_factory):
    return emulators.AzureContainer(azurite_port, tmp_path_factory.mktemp("tokens"))


@pytest.fixture
def gs(moto_port, monkeypatch):
    """obstore's Google client against moto. Google's XML API, which it speaks, is modelled on S3's."""
    account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    return emulators.S3Bucket(moto_port, "gs")


@pytest.fixture(params=["s3", "az"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def hub(monkeypatch):
    with running_hub(monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def proxy(s3):
    with Proxy(s3.port) as server:
        yield server
