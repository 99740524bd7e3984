"""Errors that say what was being done."""


def with_context(error: Exception, context: str) -> Exception:
    """The same kind of error, with words that say what we were doing, and with the original as its cause."""
    if not isinstance(error, OSError):
        new: Exception = RuntimeError(f"{context}: {type(error).__name__}: {error}")
    elif error.errno is None:
        kind = next(each for each in (PermissionError, FileNotFoundError, OSError) if isinstance(error, each))
        new = kind(f"{context}: {error}")
    else:
        new = OSError(error.errno, f"{context}: {error.strerror}")
    new.__cause__ = error
    return new
