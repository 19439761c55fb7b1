"""A structure in a file, not yet parsed."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from ase import Atoms


class Frame(NamedTuple):
    """Parsing is put off, so that a frame is cheap to pass over and its errors do not end its file."""

    parse: Callable[[], Atoms]
    # Changes whenever the frame does, so that a resumed run can tell whether it has the same input.
    fingerprint: str
    # Identifiers that the file keeps outside the structure, such as a database row's number.
    origin: Mapping[str, Any] = {}


def text_frame(parse: Callable[..., Atoms], rows: list[str], *arguments: Any) -> Frame:
    return Frame(lambda: parse(rows, *arguments), "\n".join(rows))


def bad_frame(cause: str) -> Frame:
    def parse() -> NoReturn:
        raise ValueError(cause)

    return Frame(parse, cause)


def file_fingerprint(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
