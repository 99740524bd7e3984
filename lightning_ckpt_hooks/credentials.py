"""Keep the credentials and signed queries of URLs out of all that we show or store."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
_PASSWORD = re.compile(r"(\w://[^/\s:\[]*:)([^/\s]*|(?![/\\\s]|\d+\b)[^@\n]*)(?=@)")
_TOKEN = re.compile(r"(https?://)[^/\s:@]+(?=@)")
_QUERY = re.compile(r"""([?&][\w-]*(?:sig|token|credential|secret|pass|pwd|key|auth|policy)[\w-]*=)[^&\s'"]+""", re.I)


def password_in(url: str) -> str | None:
    return found[2] if (found := _PASSWORD.search(url)) else None


def without_secrets(data: T) -> T:
    """A text, or plain data with texts in it. What has no secret is returned as it is."""
    own: Any = data
    if isinstance(data, str) and ("://" in data or "?" in data):
        for pattern in _PASSWORD, _TOKEN, _QUERY:
            own = pattern.sub(r"\1***", own)
        return data if own == data else own
    if type(data) is dict:
        own = {without_secrets(key): without_secrets(each) for key, each in own.items()}
    elif type(data) in (list, tuple):
        own = type(own)(map(without_secrets, own))
    return own  # type: ignore[no-any-return]


def clear_secrets(error: BaseException) -> None:
    """Rewrite an error and its causes, which a traceback prints too. Where that cannot be done, cut the chain."""
    seen, left = set(), [error]
    while left:
        seen.add(id(each := left.pop()))
        _rewrite(each)
        for link in "__cause__", "__context__":
            if (earlier := getattr(each, link)) is not None and id(earlier) not in seen:
                if _rewrite(earlier):
                    left.append(earlier)
                else:
                    setattr(each, link, None)


@contextmanager
def clearing_secrets() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        clear_secrets(error)
        raise


def clear_record(record: logging.LogRecord) -> bool:
    """A filter for a logger."""
    record.msg, record.args = without_secrets((record.msg, record.args))
    return True


def _rewrite(error: BaseException) -> bool:
    """Returns whether its text is free of secrets now."""
    if not _has_secret(error):
        return True
    error.args = without_secrets(error.args)
    for name in "strerror", "filename", "filename2":
        if isinstance(error, OSError) and (text := getattr(error, name)):
            setattr(error, name, without_secrets(text))
    return not _has_secret(error)


def _has_secret(error: BaseException) -> bool:
    try:
        return without_secrets(str(error)) != str(error)
    except Exception:  # Its `__str__` is broken, so a traceback shows no text of it.
        return False
