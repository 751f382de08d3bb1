"""Reads a user's text file, with a size limit."""

from pathlib import Path

from dtnd.errors import UserError

MAX_FILE_BYTES = 400_000_000


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`. Raise UserError if it is unreadable or exceeds MAX_FILE_BYTES."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: not a regular file; name a file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 10**6} MB; split it")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line}: not UTF-8 text; save the file as UTF-8") from None
