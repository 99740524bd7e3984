"""Retry after a transient error: a stale handle, a timeout, a busy server, a dropped connection."""

import errno
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from lightning_ckpt_hooks.filesystems.base import Store
from lightning_ckpt_hooks.messages import warn

T = TypeVar("T")

PAUSES: Sequence[float] = (0.25, 0.5, 1, 2, 4, 8, 15, 15, 15)
_QUIET_SECONDS = 600
_ERRNOS = """
    ESTALE EIO EREMOTEIO ECOMM EAGAIN EBUSY ETIMEDOUT ENOTCONN ENETDOWN ENETRESET ENETUNREACH EHOSTDOWN EHOSTUNREACH
"""
# By name, since they belong to libraries that may not be installed: botocore, aiohttp, azure-core and paramiko.
_CLASSES = """
    TimeoutError ConnectionError gaierror HTTPClientError IncompleteReadError ClientConnectionError ClientPayloadError
    ServiceRequestError ServiceResponseError NoValidConnectionsError
"""
_S3_CODES = "ExpiredToken", "TokenRefreshRequired", "RequestTimeout"
_SSH_TEXTS = "Socket is closed", "Server connection dropped", "Error reading SSH protocol banner"
_warned_at: dict[str, float] = {}


def is_transient(error: BaseException) -> bool:
    """The server's own answer counts first: s3fs reports any code that it does not know as EIO."""
    chain = list(_causes(error))
    for each in chain:
        response = getattr(each, "response", None)
        if isinstance(response, dict) and response.get("Error", {}).get("Code") in _S3_CODES:
            return True
        if status := _http_status(each, response):
            return status in (408, 429) or (status >= 500 and status not in (501, 507))
    return any(map(_is_transient_kind, chain))


def http_status(error: BaseException) -> int | None:
    """The server's answer behind an error, if there was one."""
    return next(filter(None, (_http_status(each, getattr(each, "response", None)) for each in _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _http_status(error: BaseException, response: Any) -> int | None:
    found = [getattr(error, name, None) for name in ("status", "status_code", "code")]
    if isinstance(response, dict):
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((each for each in found if isinstance(each, int) and 400 <= each < 600), None)


def _is_transient_kind(error: BaseException) -> bool:
    return (
        errno.errorcode.get(getattr(error, "errno", 0)) in _ERRNOS.split()
        or any(kind.__name__ in _CLASSES.split() for kind in type(error).__mro__)
        or str(error).startswith(_SSH_TEXTS)
    )


def retrying(store: Store, work: Callable[[], T], give_up: threading.Event | None = None) -> T:
    """Call `work` until it succeeds, for about a minute. It must be safe to repeat."""
    give_up, pauses, started, failed = give_up or threading.Event(), iter(PAUSES), time.monotonic(), False
    while True:
        try:
            if failed:
                store.reconnect()
            return work()
        except Exception as error:
            pause = next(pauses, None)
            is_late = failed and time.monotonic() - started > max(sum(PAUSES), 60)
            if pause is None or is_late or give_up.is_set() or not is_transient(error):
                raise
            if not failed:
                started, failed = time.monotonic(), True
                _warn_once(store, error)
            if give_up.wait(pause):
                raise


def _warn_once(store: Store, error: Exception) -> None:
    now = time.monotonic()
    if now - _warned_at.get(store.identity, -_QUIET_SECONDS) >= _QUIET_SECONDS:
        _warned_at[store.identity] = now
        warn(f"{store.url} has failed with {type(error).__name__}: {error}. Trying again for about a minute.")
