"""The text of a file, compressed or not, whichever editor saved it."""

import codecs
import io
import re
import tempfile
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from ase.io.formats import open_with_compression

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_lines(path: Path) -> Generator[str, None, None]:
    """The lines, without their ends. A byte that is not UTF-8 is kept as a surrogate: see `check_decoded`."""
    raw: Any
    with open_with_compression(str(path), "rb") as raw:
        encoding = "utf-16" if raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        with io.TextIOWrapper(raw, encoding, "surrogateescape") as text:
            for line in text:
                # Pasted text has no-break spaces, and joined files have byte-order marks in the middle.
                yield line.removesuffix("\n").replace("\xa0", " ").replace("\ufeff", "")


def check_decoded(text: str) -> None:
    """Refuse text that would be garbled in the results. Its encoding cannot be told from the bytes."""
    if not text.isascii() and _UNDECODED_BYTE.search(text):
        raise ValueError(f"the text '{show_bytes(text)[:200]}' is not UTF-8: save the file as UTF-8")


def show_bytes(text: str) -> str:
    r"""The text with each byte that was not UTF-8 spelled out, as in M\xfcller."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


class CleanCopy(io.TextIOWrapper):
    """A temporary file of `lines` that bears the original's name, as some of ASE's readers look beside the file."""

    name = ""

    def __init__(self, original: Path, lines: Iterable[str]) -> None:
        super().__init__(tempfile.TemporaryFile(prefix="equi_export-"), "utf-8", "surrogateescape")  # noqa: SIM115
        self.name = str(original.absolute())
        blanks = 0  # those at the end are left out: some readers take them for the start of more data
        for line in lines:
            if line.strip():
                self.write("\n" * blanks + line + "\n")
            blanks = 0 if line.strip() else blanks + 1
        self.seek(0)
