"""The default credentials that obstore cannot find by itself: AWS profiles, and Google's other kinds of file.

The vendors' errors may quote a secret, so only their type is ever shown.
"""

import datetime
import errno
import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from jax_pretrain_data._src.core.errors import import_extra, run_error
from jax_pretrain_data._src.storage.remote import failures

Provider = Callable[[], Any]

# obstore asks again 5 minutes before this ends, and boto3 gives out nothing with less than 10 minutes left.
_AWS_LEASE = datetime.timedelta(minutes=10)
_AWS_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_AWS_ADVICE = "Check AWS_PROFILE and the files in ~/.aws, and for SSO run `aws sso login`"

_GCLOUD_FOLDER, _GCLOUD_FILE = "~/.config/gcloud", "application_default_credentials.json"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def is_switched_on(variable: str) -> bool:
    """As obstore reads a boolean."""
    return os.environ.get(variable, "").lower() in ("1", "true", "on", "yes", "y")


class Profile(NamedTuple):
    provider: Provider | None = None
    region: str | None = None
    endpoint: str | None = None
    is_virtual: bool = False  # whether a bucket's name goes in the host


def aws_profile(region: str | None, *, needs_credentials: bool) -> Profile:
    """The settings of the AWS profile, if any. Without a provider, obstore finds credentials itself."""
    files = (os.path.expanduser(os.environ.get(variable, usual)) for variable, usual in _AWS_FILES.items())
    if not os.environ.get("AWS_PROFILE") and not any(map(os.path.isfile, files)):
        return Profile()
    import_extra("boto3", "remote")
    try:
        return _read_profile(region, needs_credentials)
    except Exception as error:
        reason = type(error).__name__
    raise run_error(f"storage: cannot use the AWS profile ({reason}). {_AWS_ADVICE}.")


def _read_profile(region: str | None, needs_credentials: bool) -> Profile:
    import botocore.config

    session = _aws_session(region)
    unsigned = {"signature_version": botocore.UNSIGNED}  # These clients then look for no credentials.
    client, amazons = (
        session.client("s3", config=botocore.config.Config(**unsigned, **keys)).meta
        for keys in ({}, {"ignore_configured_endpoint_urls": True})
    )
    return Profile(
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
        return Boto3CredentialProvider(latest, ttl=_AWS_LEASE)()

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


def google_provider() -> Provider | None:
    """None if there is no file of default credentials, or it is one that obstore finds and reads."""
    if is_switched_on("GOOGLE_SKIP_SIGNATURE"):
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
