r"""The keys and values on the comment line of an extended XYZ frame.

ASE takes each bracket, apostrophe and backslash for syntax, so it makes OH- of [OH-], and C/C=CC of C/C=C\C.
Here a quote counts only around a whole value, and brackets only around an array.
"""

import json
import re
from typing import Any

import numpy as np
from ase.io.extxyz import SPECIAL_3_3_KEYS, UNPROCESSED_KEYS

from equi_export.screening.readers.values import keep_spelling, note_as_written, number_or_text

_QUOTED = r'"((?:[^"\\]+(?=["\\])|\\.)*)"'
_PAIR = re.compile(
    rf"""(?:{_QUOTED}|([^\s=,;][^\s=]*))
    (\s*=(?:\s+(?![^\s="]+\s*=))?  # in "a= b=1", a is empty
        (?: (?:{_QUOTED}|'([^']*)') (?![^\s,;]) | (\[[^=]*?\](?![^\s;])|\{{[^=]*?\}}(?![^\s;])|\S*) )
    )?""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r'\\(["\\])')
_TRUTH = dict.fromkeys(("T", "true", "True", "TRUE"), True) | dict.fromkeys(("F", "false", "False", "FALSE"), False)
# Under these keys, F is fluorine.
_CHEMICAL_TEXT = re.compile("smiles|element|symbol|formula", re.IGNORECASE)
# Two values under one of these keys would leave the structure in doubt.
_DEFINING = re.compile(r"lattice|pbc|properties|(total_)?(charge|spin)|multiplicity", re.IGNORECASE)


def comment_labels(line: str) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    texts: dict[str, str] = {}
    for quoted_key, key, is_pair, escaped, in_apostrophes, bare in _PAIR.findall(line):
        key = key or _unescaped(quoted_key)
        if not is_pair:  # a word on its own is a flag
            labels.setdefault(key, True)
            continue
        text = _unescaped(escaped) or in_apostrophes or bare
        if texts.setdefault(key, text) != text:
            if _DEFINING.fullmatch(key):
                raise ValueError(f"it gives {key} twice, with different values")
            note_as_written(labels, key, texts[key])
            texts[key] = text
        labels[key] = _matrix(key, text) if key in SPECIAL_3_3_KEYS else _value(key, text)
        keep_spelling(labels, key, text.rstrip(",;"))
    return labels


def _unescaped(text: str) -> str:
    return _ESCAPE.sub(r"\1", text) if "\\" in text else text


def _matrix(key: str, text: str) -> np.ndarray:
    try:
        return np.array(re.sub(r"[][{},]", " ", text).split(), float).reshape(3, 3).T
    except ValueError:
        raise ValueError(f"its {key} must be nine numbers between quotes, got {text!r}") from None


def _value(key: str, text: str) -> Any:
    """What ASE's own forms stand for, and otherwise the text."""
    if text.startswith("_JSON "):
        return _array_if_numeric(json.loads(text.removeprefix("_JSON ")))
    if key.lower() in UNPROCESSED_KEYS:
        return text
    if text.startswith("[["):
        try:
            return _array_if_numeric(json.loads(text))
        except ValueError:
            return text
    in_brackets = text[:1] + text[-1:] in ("[]", "{}")
    words = (text[1:-1] if in_brackets else text.rstrip(";")).replace(",", " ").split()
    if len(words) == 1 and not in_brackets:
        if words[0] in _TRUTH and not _CHEMICAL_TEXT.search(key):
            return _TRUTH[words[0]]
        return text if isinstance(value := number_or_text(key, words[0]), str) else value
    if len(words) > 1 and all(word in _TRUTH for word in words):
        return [_TRUTH[word] for word in words]
    numbers = [number_or_text(key, word) for word in words]
    if not numbers or any(isinstance(number, str) for number in numbers):
        return text
    return numbers[0] if len(numbers) == 1 else np.array(numbers)


def _array_if_numeric(value: Any) -> Any:
    try:
        return array if (array := np.array(value)).dtype.kind in "ifb" else value
    except ValueError:  # a ragged list
        return value
