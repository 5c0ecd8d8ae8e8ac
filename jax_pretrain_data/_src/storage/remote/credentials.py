"""From the `storage` key to an obstore store, with this host's credentials."""

import datetime
import os
import re
import urllib.parse
from typing import Any, NamedTuple

from jax_pretrain_data._src.core.errors import import_extra, run_error
from jax_pretrain_data._src.storage.overlap import THREADS
from jax_pretrain_data._src.storage.remote.endpoints import endpoint_of
from jax_pretrain_data._src.storage.remote.failures import allow_http_variable
from jax_pretrain_data._src.storage.remote.providers import aws_profile, google_provider, is_switched_on
from jax_pretrain_data._src.storage.settings import Storage

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "TPU_WORKER_ID")
_S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_HOST_LABEL = "[a-z0-9-]+"  # without dots, which a store's TLS certificate would not cover
_MAX_TOKEN_BYTES = 1 << 16


class Patience(NamedTuple):
    """What a store puts up with in each of its requests."""

    retries: int
    seconds_to_send: float  # on top of `storage.timeout`


def make_store(scheme: str, bucket: str, options: Storage, sas_token: str | None, patience: Patience) -> Any:
    """Explicit credentials go in as providers, which no variable of the environment can override."""
    stores = import_extra("obstore.store", "remote")
    silence = datetime.timedelta(seconds=options.timeout)
    sending = datetime.timedelta(seconds=patience.seconds_to_send)
    client: dict[str, Any] = {
        "connect_timeout": silence,
        "read_timeout": silence + sending,
        "timeout": 10 * silence + sending,  # ends an answer that trickles in
        "pool_max_idle_per_host": str(THREADS + 16),
    }
    endpoint = endpoint_of(scheme, options)
    keys: dict[str, Any]
    if scheme == "gs":
        make = stores.GCSStore
        keys = {"base_url": endpoint, "credential_provider": google_provider()}
        if payer := os.environ.get("GOOGLE_CLOUD_QUOTA_PROJECT"):
            client["default_headers"] = {"x-goog-user-project": payer}
    elif scheme == "s3":
        make, keys = stores.S3Store, _s3_keys(bucket, endpoint, options)
        endpoint = keys["endpoint"]
    else:
        make = stores.AzureStore
        keys = {"endpoint": endpoint, "account_name": azure_account(endpoint)}
        if sas_token:
            keys["credential_provider"] = lambda: {"sas_token": sas_token, "expires_at": None}
    # Client options replace all those of the environment, so obstore no longer sees that variable.
    if (endpoint or "").startswith("http://") or is_switched_on(allow_http_variable(scheme)):
        client["allow_http"] = True
    keys = {key: value for key, value in keys.items() if value is not None}
    return make(bucket, client_options=client, retry_config={"max_retries": patience.retries}, **keys)


def _s3_keys(bucket: str, endpoint: str | None, options: Storage) -> dict[str, Any]:
    """Each setting comes from `storage`, or else the environment, or else the profile, as in boto3."""
    region = options.region or os.environ.get("AWS_REGION") or None
    has_keys = options.access_key_id or os.environ.get("AWS_ACCESS_KEY_ID")
    profile = aws_profile(region, needs_credentials=not (has_keys or is_switched_on("AWS_SKIP_SIGNATURE")))
    if options.access_key_id:
        pair = {"access_key_id": options.access_key_id, "secret_access_key": options.secret_access_key}
        profile = profile._replace(provider=lambda: pair | {"token": None, "expires_at": None})
    endpoint = endpoint or next(filter(None, map(os.environ.get, _S3_ENDPOINT_VARIABLES)), profile.endpoint)
    # Amazon's directory buckets have hosts of their own, and take only the keys of a session.
    is_express = bucket.endswith("--x-s3") and (not endpoint or ".amazonaws.com" in endpoint)
    url = endpoint and _bucket_url(endpoint, bucket, profile.is_virtual or is_express)
    is_in_host = profile.is_virtual and re.fullmatch(_HOST_LABEL, bucket)
    return {
        "endpoint": url,
        "aws_endpoint_url_s3": url,  # The variable of that name would override `endpoint`.
        # With an endpoint, this only tells obstore that the bucket's name is in it already.
        "virtual_hosted_style_request": True if url or is_in_host else None,
        "s3_express": is_express,
        "region": region or profile.region,
        "credential_provider": profile.provider,
    }


def _bucket_url(endpoint: str, bucket: str, is_virtual: bool) -> str:
    """A bucket's URL on an S3 server. Virtual addressing puts its name in the host, if a host can hold it.

    >>> _bucket_url("https://example.com", "web", True), _bucket_url("http://10.0.0.7:9000", "web", True)
    ('https://web.example.com', 'http://10.0.0.7:9000/web')
    """
    scheme, separator, host = endpoint.rstrip("/").partition("://")
    if is_switched_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # obstore's own, for an endpoint with the name
        is_virtual, host = True, host.removeprefix(f"{bucket}.")
    is_ip_address = re.match(r"\[|[\d.]+([:/]|$)", host)
    is_host_name = re.fullmatch(_HOST_LABEL, bucket.replace(".", "") if scheme == "http" else bucket)
    if is_virtual and is_host_name and not is_ip_address:
        return f"{scheme}{separator}{bucket}.{host}"
    return f"{scheme}{separator}{host}/{bucket}"


def azure_account(endpoint: str | None) -> str:
    """The storage account's name, which an emulator has in its path.

    >>> azure_account("https://corpora.blob.core.windows.net"), azure_account("http://127.0.0.1:10000/test")
    ('corpora', 'test')
    """
    url = urllib.parse.urlsplit(endpoint or "")
    account = url.path.strip("/") or url.netloc.partition(".")[0]
    if not (account := account or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")):
        raise run_error(
            "storage.endpoint: az:// paths need the storage account. Set this key to "
            "https://<account>.blob.core.windows.net, or set AZURE_STORAGE_ACCOUNT_NAME."
        )
    return account


def sas_token_file(options: Storage) -> str | None:
    """This host's file. Several spread a pod over the rate limits of several tokens."""
    paths = options._token_files
    if not paths:
        return None
    own = paths[_host_index() % len(paths)] if len(paths) > 1 else paths[0]
    return os.path.abspath(os.path.expanduser(own))


def read_sas_token(path: str) -> str:
    """The token in a file, which may also hold it as the query of a URL."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(_MAX_TOKEN_BYTES)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise run_error(f"storage.sas_token_files: cannot read {path!r} ({reason}).") from None
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    token = content.decode(encoding, "replace").strip().strip("\"'").rpartition("?")[2]
    if not re.fullmatch(r"(\w+=[!-%'-~]*(&|$))+", token, re.ASCII) or not re.search("(^|&)sig=[^&]", token):
        raise run_error(
            f"storage.sas_token_files: {path} holds no SAS token. Give it one line like sv=...&sig=..."
        )
    return token


def _host_index() -> int:
    import jax

    # `jax.process_index` starts a backend, which would take the accelerators from a torch run.
    if jax.distributed.is_initialized():
        return jax.process_index()
    ranks = (os.environ.get(variable, "") for variable in _RANK_VARIABLES)
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0)
