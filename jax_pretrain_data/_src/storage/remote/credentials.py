"""From the `storage` key and the environment to an obstore store, with this host's credentials.

obstore finds most default credentials by itself. Those of AWS profiles, and Google's other kinds of file,
come from the vendors' libraries through a *provider*: a function that obstore calls when it needs a token.
The vendors' errors may quote a secret, so only their type is ever shown.
"""

import datetime
import errno
import json
import os
import re
import urllib.parse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jax_pretrain_data._src.core.cores import launcher_rank
from jax_pretrain_data._src.core.errors import import_extra, run_error
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage.remote import failures
from jax_pretrain_data._src.storage.settings import Storage, endpoint_of

_S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_HOST_LABEL = "[a-z0-9-]+"  # without dots, which a store's TLS certificate would not cover
_MAX_TOKEN_BYTES = 1 << 16

Provider = Callable[[], Any]

_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_AWS_ADVICE = "Check AWS_PROFILE and the files in ~/.aws, and for SSO run `aws sso login`"

_GCLOUD_FOLDER, _GCLOUD_FILE = "~/.config/gcloud", "application_default_credentials.json"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


class Patience(NamedTuple):
    """What a store puts up with in each of its requests."""

    retries: int
    seconds_to_send: float  # on top of `storage.timeout`


def make_store(scheme: str, bucket: str, options: Storage, sas_token: str | None, patience: Patience) -> Any:
    """An obstore store. Explicit credentials go in as providers, which no variable can override."""
    stores = import_extra("obstore.store", "remote")
    silence = datetime.timedelta(seconds=options.timeout)
    sending = datetime.timedelta(seconds=patience.seconds_to_send)
    client: dict[str, Any] = {
        "connect_timeout": silence,
        "read_timeout": silence + sending,
        "timeout": 10 * silence + sending,  # ends an answer that trickles in
        "pool_max_idle_per_host": str(LIMITS.requests_in_flight + 16),
    }
    endpoint = endpoint_of(scheme, options)
    keys: dict[str, Any]
    if scheme == "gs":
        make = stores.GCSStore
        keys = {"base_url": endpoint, "credential_provider": _google_provider()}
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
    if (endpoint or "").startswith("http://") or _is_switched_on(failures.allow_http_variable(scheme)):
        client["allow_http"] = True
    keys = {key: value for key, value in keys.items() if value is not None}
    return make(bucket, client_options=client, retry_config={"max_retries": patience.retries}, **keys)


def _s3_keys(bucket: str, endpoint: str | None, options: Storage) -> dict[str, Any]:
    """Each setting comes from `storage`, or else the environment, or else the profile, as in boto3."""
    region = options.region or os.environ.get("AWS_REGION") or None
    has_keys = options.access_key_id or os.environ.get("AWS_ACCESS_KEY_ID")
    profile = _aws_profile(region, needs_credentials=not (has_keys or _is_switched_on("AWS_SKIP_SIGNATURE")))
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
    if _is_switched_on("AWS_VIRTUAL_HOSTED_STYLE_REQUEST"):  # obstore's own, for an endpoint with the name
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
    return launcher_rank()


def _is_switched_on(variable: str) -> bool:
    """As obstore reads a boolean."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


class _Profile(NamedTuple):
    provider: Provider | None = None
    region: str | None = None
    endpoint: str | None = None
    is_virtual: bool = False  # whether a bucket's name goes in the host


def _aws_profile(region: str | None, *, needs_credentials: bool) -> _Profile:
    """The settings of the AWS profile, if any. Without a provider, obstore finds credentials itself."""
    files = (os.path.expanduser(os.environ.get(variable, usual)) for variable, usual in _AWS_FILES.items())
    if not os.environ.get("AWS_PROFILE") and not any(map(os.path.isfile, files)):
        return _Profile()
    import_extra("boto3", "remote")
    try:
        return _read_profile(region, needs_credentials)
    except Exception as error:
        reason = type(error).__name__
    raise run_error(f"storage: cannot use the AWS profile ({reason}). {_AWS_ADVICE}.")


def _read_profile(region: str | None, needs_credentials: bool) -> _Profile:
    import botocore.config

    session = _aws_session(region)
    unsigned = {"signature_version": botocore.UNSIGNED}  # These clients then look for no credentials.
    client, amazons = (
        session.client("s3", config=botocore.config.Config(**unsigned, **keys)).meta
        for keys in ({}, {"ignore_configured_endpoint_urls": True})
    )
    return _Profile(
        _aws_provider(session) if needs_credentials else None,
        session.region_name,
        None if client.endpoint_url == amazons.endpoint_url else client.endpoint_url,
        (client.config.s3 or {}).get("addressing_style") == "virtual",
    )


def _aws_provider(session: Any) -> Provider | None:
    from obstore.auth.boto3 import Boto3CredentialProvider

    if (credentials := session.get_credentials()) is None:
        return None
    is_in_a_file = credentials.method in ("shared-credentials-file", "config-file")

    def provide() -> Any:
        # boto3 renews what it fetches, but would never notice a new session token in a file.
        latest = _aws_session(session.region_name) if is_in_a_file else session
        return Boto3CredentialProvider(latest, ttl=datetime.timedelta(seconds=LIMITS.aws_lease_seconds))()

    return _explaining(provide, _passing_at_aws, "The AWS profile", _AWS_ADVICE)


def _passing_at_aws(error: Exception) -> type[OSError] | None:
    from botocore import exceptions

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return failures.passing(status, error.response.get("Error", {}).get("Code", ""))
    return OSError if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError) else None


def _aws_session(region: str | None) -> Any:
    import boto3
    import botocore.session

    core = botocore.session.Session()
    for left_to_obstore in ("container-role", "iam-role"):
        core.get_component("credential_provider").remove(left_to_obstore)
    # Assuming a role needs a region.
    region = region or core.get_config_variable("region") or "us-east-1"
    return boto3.Session(botocore_session=core, region_name=region)


def _google_provider() -> Provider | None:
    """None if there is no file of default credentials, or it is one that obstore finds and reads."""
    if _is_switched_on("GOOGLE_SKIP_SIGNATURE"):
        return lambda: {"token": "", "expires_at": None}  # Never asked, but obstore then reads no file.
    if any(variable.startswith("GOOGLE_SERVICE_ACCOUNT") for variable in os.environ):
        return None
    named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
    folder = os.environ.get("CLOUDSDK_CONFIG")
    path = Path(os.path.expanduser(named or os.path.join(folder or _GCLOUD_FOLDER, _GCLOUD_FILE)))
    if not named and not os.path.isfile(path):
        return None
    advice = "Check that file, or run `gcloud auth application-default login`"
    try:
        content = json.loads(path.read_bytes())
        if content["type"] in ("service_account", "authorized_user") and (named or not folder):
            return None
        return _explaining(_google_auth(content), _passing_at_google, f"The file {str(path)!r}", advice)
    except ModuleNotFoundError:
        raise
    except Exception as error:
        reason = type(error).__name__
    raise run_error(f"storage: cannot use the Google credentials in {path} ({reason}). {advice}.")


def _google_auth(content: dict[str, Any]) -> Provider:
    auth, transport = (
        import_extra(name, "remote") for name in ("google.auth", "google.auth.transport.requests")
    )
    from obstore.auth.google import GoogleCredentialProvider

    # Not `google.auth.default`, which waits for a metadata server to learn a project that is not needed.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It is for strangers' files.
        credentials, _ = auth.load_credentials_from_dict(content)
    request = transport.Request()
    request.session.hooks["response"].append(_raise_if_overloaded)
    scoped = auth.credentials.with_scopes_if_required(credentials, [_GOOGLE_SCOPE])
    return GoogleCredentialProvider(scoped, request=request)


def _raise_if_overloaded(response: Any, **request: Any) -> None:
    """Makes it a failure of transport, which google-auth would otherwise report like a refusal."""
    if response.status_code >= 500 or response.status_code == 429:
        response.raise_for_status()


def _passing_at_google(error: Exception) -> type[OSError] | None:
    from google.auth.exceptions import TransportError

    return OSError if isinstance(error, TransportError) or getattr(error, "retryable", False) else None


def _explaining(
    provide: Provider, passing: Callable[[Exception], type[OSError] | None], who: str, advice: str
) -> Provider:
    """`provide`, whose failure is an `OSError` that says whether to try again.

    Args:
        passing: For an error that may pass, the type to raise in its place.
    """

    def provider() -> Any:
        try:
            return provide()
        except Exception as error:
            kind, problem = passing(error), f"{who} gave no credentials ({type(error).__name__})"
        raise kind(errno.EIO, problem) if kind else OSError(errno.EACCES, f"{problem}. {advice}")

    return provider
