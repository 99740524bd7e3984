"""Errors that say what was being done."""


def with_context(error: Exception, context: str) -> Exception:
    """The same kind of error, with words that say what we were doing."""
    if not isinstance(error, OSError):
        return RuntimeError(f"{context}: {type(error).__name__}: {error}")
    if error.errno is None:
        kind = next(each for each in (PermissionError, FileNotFoundError, OSError) if isinstance(error, each))
        return kind(f"{context}: {error}")
    return OSError(error.errno, f"{context}: {error.strerror}")
