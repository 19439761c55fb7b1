"""Where a package is written."""

import os
import tempfile
from pathlib import Path

from equi_export.package.archive import FLUX_MODEL, write_package
from equi_export.package.loader import Package, temporary_path


class Destination:
    """A bad path is refused at once, and not after minutes of compiling. None stands for a temporary file."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.temporaries = tempfile.gettempdir()  # the workspace may give it another name for a while
        self.path = None if path is None else Path(path).expanduser().absolute()
        if self.path is None:
            return
        if self.path.suffix != ".pt2":
            raise ValueError(f"torch loads only packages whose name ends in .pt2, got {self.path.name}")
        if self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder")
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"the folder {self.path.parent} does not exist")
        if not os.access(self.path.parent, os.W_OK):
            raise PermissionError(f"cannot write to {self.path.parent}")

    def write(self, package: Package, flux_model: Package | None = None) -> None:
        """Copy a package out of the workspace, together with its manifest, and point it to the copy."""
        path = self.path or temporary_path(self.temporaries)
        others = {FLUX_MODEL: (flux_model.path, flux_model.manifest)} if flux_model else {}
        package.manifest.update(write_package(package.path, package.manifest, path, others))
        package.path = path
        if self.path is None:
            package._own_its_file()
