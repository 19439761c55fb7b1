"""Writing a file so that its readers see all of it or none, and hashing our own."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file, which takes the place of `path` only if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def source_digest() -> str:
    """Return a hash of this package's source files. A version would not do: people edit their clone."""
    ours = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in ours)).hexdigest()
