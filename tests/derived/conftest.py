from tests.storage.conftest import moto_port, no_default_credentials, s3, short_pauses  # noqa: F401
