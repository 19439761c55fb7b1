"""Writing the manifest into a .pt2, and reading it back.

Each field is an entry `equi_export.<field>` of AOTInductor's own metadata, with a JSON value.
So C++ reads it through `AOTIModelPackageLoader::get_metadata`, and Python through `zipfile`.
"""

import hashlib
import json
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equi_export.files import replacing
from equi_export.package.errors import PackageError
from equi_export.package.manifest import Manifest

FORMAT_VERSION = 1
# The names by which torch's loaders know the models of an archive.
MAIN_MODEL, FLUX_MODEL = "model", "heat_flux"

_PREFIX = "equi_export."
_SEAL = b"equi_export crc32 %08x"
_METADATA_SUFFIX = "wrapper_metadata.json"


def write_package(
    compiled: Path, manifest: Manifest, path: Path, others: Mapping[str, tuple[Path, Manifest]] | None = None
) -> Manifest:
    """Copy AOTInductor's archive to `path` with the manifest inside, and return that with its checksum.

    `others` has the archive and the manifest of each further model, by its name.
    """
    with replacing(path) as scratch:
        with zipfile.ZipFile(scratch, "w") as target:
            target.comment = _SEAL % 0
            own_name, metadata = _copy(compiled, manifest, target, MAIN_MODEL)
            for model, other in (others or {}).items():
                name, of_other = _copy(*other, target, model)
                target.writestr(name, json.dumps(of_other))
            metadata[_PREFIX + "checksum"] = json.dumps(_checksum(target, metadata))
            target.writestr(own_name, json.dumps(metadata))
        _seal(scratch)
    return _fields(metadata)


def _seal(path: Path) -> None:
    """Fill in the archive's comment with the CRC-32 of all before it, which C++ can check without a zip reader."""
    with path.open("r+b") as file:
        left, crc = path.stat().st_size - len(_SEAL % 0), 0
        while left:
            block = file.read(min(left, 1 << 20))
            left, crc = left - len(block), zlib.crc32(block, crc)
        file.write(_SEAL % crc)


def _folder(model: str) -> str:
    return f"/aotinductor/{model}/"


def _is_metadata(name: str, model: str) -> bool:
    return name.endswith(_METADATA_SUFFIX) and _folder(model) in name


def _copy(compiled: Path, manifest: Manifest, target: zipfile.ZipFile, model: str) -> tuple[str, dict[str, str]]:
    """Copy all of a model but its metadata. Return the name and the entries of that, with the manifest's added."""
    with zipfile.ZipFile(compiled) as source:
        names = {name.replace(_folder(MAIN_MODEL), _folder(model)): name for name in source.namelist()}
        [metadata_name] = (name for name in names if _is_metadata(name, model))
        metadata = json.loads(source.read(names.pop(metadata_name)))
        for name, old_name in names.items():
            if model == MAIN_MODEL or _folder(model) in name:
                large = source.getinfo(old_name).file_size > 1 << 30
                with source.open(old_name) as member, target.open(name, "w", force_zip64=large) as copy:
                    shutil.copyfileobj(member, copy)
    return metadata_name, metadata | {_PREFIX + field: json.dumps(value) for field, value in manifest.items()}


def _metadata(archive: zipfile.ZipFile, model: str) -> dict[str, str]:
    names = [name for name in archive.namelist() if _is_metadata(name, model)]
    return json.loads(archive.read(names[0])) if len(names) == 1 else {}


def read_manifest(path: Path, model: str = MAIN_MODEL) -> Manifest:
    """The manifest of one model of an intact package, with the checksum of them all. Runs none of its code."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                metadata = _metadata(archive, MAIN_MODEL)
                _check_format(path, _fields(metadata))
                checksum, manifest = _checksum(archive, metadata), _fields(_metadata(archive, model))
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, NotImplementedError) as error:
            raise PackageError(
                f"{path} is truncated, damaged or not a .pt2 package ({error}). Copy or export it again."
            ) from error
    if _fields(metadata).get("checksum") != checksum:
        raise PackageError(f"{path} was altered after export: its checksum does not match. Copy or export it again.")
    return manifest | {"checksum": checksum}


def _check_format(path: Path, manifest: Manifest) -> None:
    if not isinstance(manifest.get("format"), int):
        raise PackageError(f"{path} has no equi_export manifest. Make a package with `equi-export compile`.")
    if manifest["format"] > FORMAT_VERSION:
        raise PackageError(
            f"{path} has format {manifest['format']}, and this equi_export reads up to {FORMAT_VERSION}. "
            "Upgrade equi_export."
        )


def _fields(metadata: dict[str, str]) -> Manifest:
    found: Any = {key[len(_PREFIX) :]: json.loads(value) for key, value in metadata.items() if key.startswith(_PREFIX)}
    return found


def _checksum(archive: zipfile.ZipFile, metadata: dict[str, str]) -> str:
    covered = {key: value for key, value in metadata.items() if key != _PREFIX + "checksum"}
    digest = hashlib.sha256(json.dumps(covered, sort_keys=True).encode())
    for name in sorted(archive.namelist()):
        if not _is_metadata(name, MAIN_MODEL):
            digest.update(f"\0{name}\0{archive.getinfo(name).file_size}\0".encode())
            with archive.open(name) as member:
                while block := member.read(1 << 20):
                    digest.update(block)
    return "sha256:" + digest.hexdigest()
