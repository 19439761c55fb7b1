"""Crystallographic information files."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from ase import Atoms
from ase.data import atomic_numbers
from ase.io.cif import CIFBlock, parse_cif

from equi_export.screening.readers.frame import Frame
from equi_export.screening.readers.sites import check_merged_sites, check_ordered
from equi_export.screening.readers.text import show_bytes
from equi_export.screening.readers.values import number_or_text


def cif_frames(lines: Iterator[str]) -> Iterator[Frame]:
    text = "\n".join(lines)
    if re.search(r"^\s*_atom_site\.cartn_x", text, re.IGNORECASE | re.MULTILINE):
        from equi_export.screening.readers.macromolecules import mmcif_frames

        yield from mmcif_frames(text)
        return
    if "_atom_site.fract_x" in text:  # the newer spelling of the same tags
        text = re.sub(r"(?m)^(\s*_\w+)\.", r"\1_", text)
    text = re.sub(r"(?m)^(\s*_\S*database_code\S*[ \t]+)(\d\w+)", _quoted_if_name, text)
    for block in parse_cif(io.StringIO(text)):
        # Other blocks describe a publication. ASE also passes over one with broken sites, in silence.
        if any(tag.startswith(("_atom_site_", "_cell_length")) for tag in block):
            yield Frame(partial(_parse, block), repr((block.name, dict(block))))


def _quoted_if_name(match: re.Match[str]) -> str:
    """ASE would make a number of a code such as 1E10."""
    return f"{match[1]}'{match[2]}'" if isinstance(number_or_text("", match[2]), str) else match[0]


def _parse(block: CIFBlock) -> Atoms:
    tags: dict[str, Any] = dict(block)
    for tag in [tag for tag in tags if tag.startswith("_atom_site_") and not isinstance(tags[tag], list)]:
        tags[tag] = [tags[tag]]  # a single site may be given without a loop
    tags["_atom_site_type_symbol"] = symbols = _symbols(tags)
    occupancies = tags.get("_atom_site_occupancy", ["."] * len(symbols))
    tags["_atom_site_occupancy"] = [1.0 if value in (".", "?") else value for value in occupancies]
    if "_atom_site_fract_x" in tags and (missing := [tag for tag in block.cell_tags if tag not in tags]):
        raise ValueError(f"it lacks {missing[0]}")
    block = CIFBlock(block.name, tags)
    atoms = block.get_atoms()
    check_ordered(atoms)
    check_merged_sites(block.get_unsymmetrized_structure(), atoms)
    atoms.info["cif_block"] = show_bytes(block.name)
    for tag in [tag for tag in tags if "database_code" in tag]:
        atoms.info[tag.lstrip("_")] = show_bytes(tags[tag]) if isinstance(tags[tag], str) else tags[tag]
    return atoms


def _symbols(tags: dict[str, Any]) -> list[str]:
    """Each site's element. ASE would read SR as sulphur."""
    if "_atom_site_type_symbol" in tags:
        return [str(symbol).capitalize() for symbol in tags["_atom_site_type_symbol"]]
    if "_atom_site_label" not in tags:
        raise ValueError("it lists no atom sites")
    labels = list(map(str, tags["_atom_site_label"]))
    for label in labels:
        if re.match("[A-Z]{2}", label) and {label[0], label[:2].capitalize()} <= atomic_numbers.keys():
            raise ValueError(f"the site {label} may be {label[0]} or {label[:2].title()}: add _atom_site_type_symbol")
    return [label.capitalize() if label[:2].islower() or label[0] not in atomic_numbers else label for label in labels]
