"""What an export tells its user: its progress, its warnings and, on request, its graphs and kernels."""

import itertools
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

Progress = Callable[[str], object]
DUMP_VARIABLE = "EQUI_EXPORT_DUMP"


class Log:
    """`progress` is that of `export`. If $EQUI_EXPORT_DUMP names a folder, each export dumps to a new one inside it."""

    def __init__(self, progress: Progress | bool | None) -> None:
        if progress is None:
            progress = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.progress, self.start = progress, time.monotonic()
        self.folder, self.numbers = None, itertools.count(1)
        if parent := os.path.expanduser(os.environ.get(DUMP_VARIABLE, "")):
            os.makedirs(parent, exist_ok=True)
            self.folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))

    def stage(self, text: str) -> None:
        if callable(self.progress):
            self.progress(text)
        elif self.progress:
            print(f"[equi_export {time.monotonic() - self.start:4.0f} s] {text}", file=sys.stderr, flush=True)

    def dump(self, name: str, text: str) -> None:
        if self.folder:
            (self.folder / f"{next(self.numbers):02}-{name}").write_text(text, "utf-8")


def warn(message: str) -> None:
    """Warn at the line of the user's code that started the export."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda name: name.startswith("equi_export."), modules)
    warnings.warn(f"equi_export.export {message}", stacklevel=len(list(ours)) + 1)
