"""Entries of the cache that end in their own checksum, so that a damaged one counts as absent."""

import hashlib
from pathlib import Path

from equi_export.kernels.cache import mark_used, publish

_DIGEST_BYTES = 32


def publish_sealed(entry: Path, content: bytes) -> None:
    publish(entry, content + _seal(entry, content))


def read_sealed(entry: Path) -> bytes | None:
    mark_used(entry)
    stored = entry.read_bytes() if entry.exists() else b""
    content, seal = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return content if seal == _seal(entry, content) else None


def _seal(entry: Path, content: bytes) -> bytes:
    """It covers the name too, which is the entry's key."""
    return hashlib.sha256(entry.name.encode() + content).digest()
