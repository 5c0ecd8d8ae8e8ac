"""From obstore's errors to our own, which name the cause and cannot hold a secret.

A store's error may quote the request, signature and all. So no response is quoted beyond its status and
error code.
"""

import errno
import re

from jax_pretrain_data._src.core.errors import quoted
from jax_pretrain_data._src.storage.retry import Throttled

_STATUS = re.compile(r"status code: (\d{3})([A-Za-z ]*)")
_CODE = re.compile(r"<Code>([A-Za-z]{1,60})</Code>")
_CAUSE = re.compile(r"TimedOut|ConnectionRefused|ConnectionReset|IncompleteBody|dns error|InvalidCertificate")
_FROM_PROVIDER = re.compile(r"[\w ]+ credential provider: (\w+): \[Errno (\d+)\] (.*)")
_BAD_KEY = re.compile(
    r'Encountered object with invalid path: [\w ]*Path "(.*?)"(: Enc| contained)', re.DOTALL
)
_TRANSCODED = re.compile("(ETag|Content-Length) Header missing|Received non-partial response")
_ENVIRONMENT_PREFIXES = {"s3": "AWS", "gs": "GOOGLE", "az": "AZURE"}


def allow_http_variable(scheme: str) -> str:
    return f"{_ENVIRONMENT_PREFIXES[scheme]}_ALLOW_HTTP"


def translated(error: Exception, scheme: str) -> OSError:
    """An error whose number says whether to try again."""
    text = str(error)
    found = _CODE.search(text)
    code = found[1] if found else ""
    if isinstance(error, FileNotFoundError) or code in ("NoSuchBucket", "ContainerNotFound"):
        return OSError(errno.ENOENT, "No such object")
    if ours := _FROM_PROVIDER.match(text):
        return (Throttled if ours[1] == Throttled.__name__ else OSError)(int(ours[2]), ours[3])
    if answer := _STATUS.search(text):
        return _refusal(int(answer[1]), f"The store answered {answer[1]}{answer[2]} {code}".strip(), code)
    if lasting := _lasting_cause(text, scheme):
        return OSError(errno.EPROTO, lasting)
    cause = _CAUSE.search(text)
    return OSError(errno.EIO, summary(text) + (f" ({cause[0]})" if cause else ""))


def passing(status: int, code: str) -> type[OSError] | None:
    """The type of error for an answer that is worth another try, from a store or a token service."""
    # The answer to a HEAD has no body, and so no code.
    is_busy = status == 429 or (status == 503 and code in ("SlowDown", "ServerBusy", ""))
    if is_busy or code.startswith("Throttling"):  # Amazon's token service says that with a 400.
        return Throttled
    is_passing = status >= 500 or status in (408, 409) or code in ("RequestTimeout", "IDPCommunicationError")
    return OSError if is_passing else None


def _refusal(status: int, reason: str, code: str) -> OSError:
    if status in (401, 403) or code in ("ExpiredToken", "InvalidToken"):
        return OSError(errno.EACCES, f"{reason}. Check the credentials, their expiry and their permissions")
    if kind := passing(status, code):
        return kind(errno.EIO, reason)
    if code == "UserProjectMissing":
        reason += ". The bucket bills its readers: set GOOGLE_CLOUD_QUOTA_PROJECT"
    return OSError(errno.ERANGE if status == 416 else errno.EPROTO, reason)


def _lasting_cause(text: str, scheme: str) -> str | None:
    if "redirect without LOCATION" in text:
        return "The bucket is in another region. Set storage.region"
    if "builder error" in text:
        return (
            "The environment's endpoint is not an https:// URL. To allow http://, set "
            f"{allow_http_variable(scheme)}=true, or name it in storage.endpoint"
        )
    if key := _BAD_KEY.match(text):
        return (
            f"The key {quoted(key[1])} keeps this folder from being listed: a key may have no empty part "
            "(//), no part . or .. and no control character. Rename or delete it, or name the other files "
            "one by one"
        )
    if _TRANSCODED.search(text):
        return (
            "The store does not serve this object by range, as when it is stored with Content-Encoding: gzip "
            "and unpacked on the way. Upload it again without that encoding; a .gz file is read as it is"
        )
    return None


def summary(text: str) -> str:
    """The first line of obstore's own words, without URLs or anything that it quotes."""
    return re.sub(r" ?(\w+://\S+|[\"`<].*)", "", text.partition("\n")[0])[:200]
