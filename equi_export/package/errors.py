"""The errors that callers may want to catch."""

import re

# How C++, torch, vesin and AOTInductor's calls to torch each say that an allocation failed.
_NO_MEMORY = re.compile(r"bad_alloc|(can't|could not) allocate memory|out of memory|aoti_torch_empty_strided")


class ExportError(RuntimeError):
    """A model could not be exported, or its package did not match it. No file was written.

    Example:
        >>> try:  # doctest: +SKIP
        ...     equi_export.export(model, path="model.pt2")
        ... except equi_export.ExportError as error:
        ...     print(error)
    """


class PackageError(RuntimeError):
    """A file is not a package that this machine can run.

    It is damaged, or was built for another device, CPU or torch. The message says which, and how to mend it.

    Example:
        >>> try:  # doctest: +SKIP
        ...     package = equi_export.load("model.pt2")
        ... except equi_export.PackageError:
        ...     package = equi_export.export(model, path="model.pt2")
    """


class OutOfMemory(MemoryError, RuntimeError):
    """A call needed more memory than there is. It is also a RuntimeError, as torch's own error for that is."""


def explain_lack_of_memory(error: Exception, atoms: int | None) -> None:
    """Raise `OutOfMemory` if `error` is a failed allocation. `atoms` is None for a package that is no potential."""
    if isinstance(error, OutOfMemory) or not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
        return
    if atoms is None:
        raise OutOfMemory("out of memory: call the package with smaller inputs") from error
    raise OutOfMemory(
        f"out of memory for {atoms:,} atoms. A package made with tabulate=True needs much less, and one in float32 "
        "half as much as in float64. Or compute fewer atoms in a call, or spread them over machines with LAMMPS."
    ) from error
