"""The `storage` key, the rule for its `endpoint`, and the default folders of the cache."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

import pydantic

from jax_pretrain_data._src.core.errors import ConfigError, run_error
from jax_pretrain_data._src.core.options import Options, Paths

SCHEMES = ("s3", "gs", "az")
_ENDPOINT = r"https?://([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?(/[A-Za-z0-9_./~-]*)?"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Storage(Options):
    """How files are read. Nothing here changes a batch. Credentials default to the environment's.

    Attributes:
        endpoint: The store's URL, or a mapping from schemes to URLs. Azure needs it, or
            `AZURE_STORAGE_ACCOUNT_NAME`.
        region: S3's region. By default `AWS_REGION`, the profile's, or `us-east-1`.
        access_key_id: An S3 key's id.
        secret_access_key: That key's secret. Set both or neither.
        sas_token_files: Local files with an Azure SAS token each. Hosts take them in turn, and reread a
            refused one.
        retries: How often a failed read is retried. Pauses double from 0.1 s to 15 s.
        timeout: Seconds of silence after which a request fails. Half as long gives a warning.
        download_gigabytes: The most disk space for downloaded copies.
    """

    endpoint: str | dict[str, str] | None = None
    region: str | None = None
    access_key_id: str | None = dataclasses.field(default=None, repr=False)
    secret_access_key: str | None = dataclasses.field(default=None, repr=False)
    sas_token_files: Paths | None = dataclasses.field(default=None, repr=False)
    retries: Annotated[int, pydantic.Field(ge=0, le=1000)] = 10
    timeout: Annotated[float, pydantic.Field(ge=0.001, le=86400)] = 30
    download_gigabytes: Annotated[float, pydantic.Field(gt=0, le=1e9)] = 100

    @classmethod
    def _from_mapping(cls, keys: Mapping[Any, Any]) -> Self:
        if "mmap" in keys:
            raise ConfigError("mmap: files are always read, never memory-mapped. Remove this key.")
        return super()._from_mapping(keys)

    def _validate(self) -> None:
        # No message here quotes its value, since the mistake may be a secret in the wrong place.
        if isinstance(self.endpoint, dict) and not self.endpoint.keys() <= set(SCHEMES):
            raise ConfigError(f"endpoint: each of its keys must be one of {', '.join(SCHEMES)}, without ://.")
        urls = self.endpoint.values() if isinstance(self.endpoint, dict) else [self.endpoint]
        if not all(url is None or re.fullmatch(_ENDPOINT, url) for url in urls):
            raise ConfigError(
                "endpoint: it must be a URL such as https://host:port, with no query or password. "
                "Credentials have keys of their own."
            )
        if self.region is not None and not re.fullmatch("[A-Za-z0-9_-]+", self.region):
            raise ConfigError("region: it must be a name such as us-east-1.")
        for key, other in (("access_key_id", "secret_access_key"), ("secret_access_key", "access_key_id")):
            if (value := getattr(self, key)) is None:
                continue
            if not re.fullmatch("[!-~]+", value):
                raise ConfigError(f"{key}: it is empty, or has a space or a line end. Copy it again.")
            if getattr(self, other) is None:
                raise ConfigError(f"{other}: this key is required with {key}. Add it.")
        if self.sas_token_files is not None and not (self._token_files and all(self._token_files)):
            raise ConfigError("sas_token_files: it is empty. Name at least one file, or leave the key out.")
        if any("sig=" in path for path in self._token_files):
            raise ConfigError("sas_token_files: it holds a token. Put that in a file, and name the file.")

    @property
    def _token_files(self) -> list[str]:
        paths = self.sas_token_files if isinstance(self.sas_token_files, tuple) else [self.sas_token_files]
        return [os.fspath(path) for path in paths if path is not None]


def default_cache_dir() -> str:
    return os.environ.get("JPD_CACHE_DIR") or user_cache_dir()


def local_cache_dir(cache_dir: str | None) -> str:
    """Where downloads and temporary files go, also when the cache itself is in a bucket."""
    folders = (cache_dir, default_cache_dir(), user_cache_dir())
    return os.path.abspath(os.path.expanduser(next(path for path in folders if path and "://" not in path)))


def user_cache_dir() -> str:
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(user_cache, "jax_pretrain_data")


def endpoint_of(scheme: str, options: Storage) -> str | None:
    endpoint = options.endpoint.get(scheme) if isinstance(options.endpoint, dict) else options.endpoint
    return endpoint and endpoint.rstrip("/")


def check_endpoint(options: Storage, paths: Collection[str]) -> None:
    """Refuses a single URL unless the paths, and the other keys of `storage`, are all for one store.

    Whatever goes to an endpoint carries the credentials of its store.
    """
    if not isinstance(options.endpoint, str):
        return
    used = [scheme for scheme in SCHEMES if any(path.startswith(f"{scheme}://") for path in paths)]
    own_keys = {"s3": options.access_key_id or options.region, "az": options.sas_token_files}
    configured = [scheme for scheme, value in own_keys.items() if value]
    if len(used) > 1:
        doubt = f"the run has {' and '.join(f'{scheme}://' for scheme in used)} paths"
    elif used and configured and used[0] not in configured:
        doubt = f"the run has {used[0]}:// paths while other keys of `storage` are for {configured[0]}://"
    else:
        return
    example = (configured or used)[0]
    raise run_error(
        f"storage.endpoint: it is one URL, but {doubt}, so one store could get another's credentials. "
        f"Say whose it is, as in endpoint: {{{example}: {options.endpoint!r}}}"
    )
