"""Writing the manifest into a .pt2, and reading it back.

Each field is an entry `equi_export.<field>` of AOTInductor's own metadata, with a JSON value.
So C++ reads it through `AOTIModelPackageLoader::get_metadata`, and Python through `zipfile`.
"""

import hashlib
import json
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import Any

from equi_export.files import replacing
from equi_export.package.errors import PackageError
from equi_export.package.manifest import Manifest

FORMAT_VERSION = 1

_PREFIX = "equi_export."
_SEAL = b"equi_export crc32 %08x"
_METADATA_SUFFIX = "wrapper_metadata.json"


def write_package(compiled: Path, manifest: Manifest, path: Path) -> Manifest:
    """Copy AOTInductor's archive to `path` with the manifest inside. Returns it with its checksum."""
    with replacing(path) as scratch:
        metadata = _copy_with_manifest(compiled, manifest, scratch)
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


def _copy_with_manifest(compiled: Path, manifest: Manifest, path: Path) -> dict[str, str]:
    with zipfile.ZipFile(compiled) as source, zipfile.ZipFile(path, "w") as target:
        target.comment = _SEAL % 0
        [metadata_name] = (name for name in source.namelist() if name.endswith(_METADATA_SUFFIX))
        metadata = json.loads(source.read(metadata_name))
        metadata.update({_PREFIX + field: json.dumps(value) for field, value in manifest.items()})
        metadata[_PREFIX + "checksum"] = json.dumps(_checksum(source, metadata))
        for name in source.namelist():
            if name == metadata_name:
                target.writestr(name, json.dumps(metadata))
            else:
                large = source.getinfo(name).file_size > 1 << 30
                with source.open(name) as member, target.open(name, "w", force_zip64=large) as copy:
                    shutil.copyfileobj(member, copy)
    return metadata


def read_manifest(path: Path) -> Manifest:
    """The manifest of an intact package. Runs none of the package's code."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith(_METADATA_SUFFIX)]
                metadata = json.loads(archive.read(names[0])) if len(names) == 1 else {}
                manifest = _fields(metadata)
                _check_format(path, manifest)
                intact = manifest.get("checksum") == _checksum(archive, metadata)
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, NotImplementedError) as error:
            raise PackageError(
                f"{path} is truncated, damaged or not a .pt2 package ({error}). Copy or export it again."
            ) from error
    if not intact:
        raise PackageError(f"{path} was altered after export: its checksum does not match. Copy or export it again.")
    return manifest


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
        if not name.endswith(_METADATA_SUFFIX):
            digest.update(f"\0{name}\0{archive.getinfo(name).file_size}\0".encode())
            with archive.open(name) as member:
                while block := member.read(1 << 20):
                    digest.update(block)
    return "sha256:" + digest.hexdigest()
