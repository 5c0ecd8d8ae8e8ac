"""Which store `storage.endpoint` belongs to. Whatever goes there carries that store's credentials."""

from collections.abc import Collection

from jax_pretrain_data._src.core.errors import run_error
from jax_pretrain_data._src.storage.settings import SCHEMES, Storage


def endpoint_of(scheme: str, options: Storage) -> str | None:
    endpoint = options.endpoint.get(scheme) if isinstance(options.endpoint, dict) else options.endpoint
    return endpoint and endpoint.rstrip("/")


def check_endpoint(options: Storage, paths: Collection[str]) -> None:
    """Refuses a single URL unless the paths, and the other keys of `storage`, are all for one store."""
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
