"""Whether an unfinished run of release 0.1.0 can go on, or holds results for structures that it misread."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from ase import Atoms

from equi_export.package.extra_inputs import extra_inputs_of
from equi_export.package.manifest import Manifest
from equi_export.screening.output import Progress
from equi_export.screening.sources import SourceFrame
from equi_export.structures.extras import extras_of

# That release saw no key that follows a lone apostrophe in an XYZ comment.
_HIDDEN_KEYS = re.compile(r"\d+\n[^'\n]*'[^'\n]*=[^'\n]*\n")


def is_read_as_before(manifest: Manifest, frames: Iterator[SourceFrame], progress: Progress) -> bool:
    """Return whether today's readers give the finished frames the structures and inputs that they had then.

    A frame of a format that was misread has another fingerprint today, so the digests differ.
    """
    if extra_inputs_of(manifest):
        frames = itertools.takewhile(lambda source: _has_same_inputs(manifest, source), frames)
    return progress.matches(frames)


def _has_same_inputs(manifest: Manifest, source: SourceFrame) -> bool:
    """That release looked for the charge and the spin under the model's own keys alone."""
    try:
        atoms = source.atoms()
    except ValueError:
        return True
    own_keys = [key for extra in extra_inputs_of(manifest) for key in (extra.name, extra.key)]
    then = atoms.copy()
    then.info = {key: value for key, value in atoms.info.items() if key in own_keys}
    then.arrays = {key: array for key, array in atoms.arrays.items() if key in (*own_keys, "numbers", "positions")}
    return _inputs(manifest, then) == _inputs(manifest, atoms) and not _HIDDEN_KEYS.match(source.frame.fingerprint)


def _inputs(manifest: Manifest, atoms: Atoms) -> list[Any] | None:
    try:
        return [values.tolist() for values in extras_of(atoms, manifest, {})]
    except ValueError:
        return None
