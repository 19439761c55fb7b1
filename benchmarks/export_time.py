"""How long MACE-MP-0 medium takes to export with every cache empty: python -m benchmarks.export_time"""

import os
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.workloads import mace_model

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.save(mace_model().float(), f"{folder}/mace.model")
        # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder.
        caches = dict.fromkeys(("EQUI_EXPORT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        code = "import sys; from equi_export.cli import main; sys.exit(main())"
        command = [sys.executable, "-c", code, "compile", f"{folder}/mace.model", "-o", f"{folder}/mace.pt2"]
        start = time.monotonic()
        subprocess.run([*command, *sys.argv[1:]], env={**os.environ, **caches}, check=True)
        print(f"the whole command took {time.monotonic() - start:.0f} s")
