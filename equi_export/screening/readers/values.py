"""A label's value, from the text that a file has for it."""

import re
from typing import Any

from ase.calculators.calculator import all_properties

_INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
_REAL = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf)", re.ASCII | re.IGNORECASE)
# Identifiers that a number would not give back: 00123, one too long for 64 bits, or a PDB code such as 1E10.
_DIGITS_AS_NAME = re.compile(r"0\d+|\d{19,}|(?=.{4})\d+[eE]\d+")
# The label that keeps the input's spelling of a value that we write otherwise: version=1.10 becomes the number 1.1.
AS_WRITTEN = "as_written"


def number_or_text(key: str, text: str) -> Any:
    if key not in all_properties and _DIGITS_AS_NAME.fullmatch(text):
        return text
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _REAL.fullmatch(text) else text


def keep_spelling(labels: dict[str, Any], key: str, text: str) -> None:
    """Note `text` if the number or truth value `labels[key]` is written otherwise. A result is only a number."""
    value = labels[key]
    is_changed = isinstance(value, (int, float)) and text != ("FT"[value] if isinstance(value, bool) else repr(value))
    if is_changed and key not in all_properties:
        note_as_written(labels, key, text)


def note_as_written(labels: dict[str, Any], key: str, text: str) -> None:
    labels[AS_WRITTEN] = f"{labels.get(AS_WRITTEN, '')} {key}={text}".lstrip()


def add_label(labels: dict[str, Any], key: str, value: Any, prefix: str) -> None:
    """Add a label without replacing one of the file's own."""
    while key in labels:
        key = prefix + key
    labels[key] = value
