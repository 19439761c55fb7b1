"""From generated source to a Triton function."""

import functools
import hashlib
import importlib.util
from typing import Any

from equi_export.kernels.cache import cache_directory, mark_used, publish


def missing_triton(device_type: str) -> str | None:
    """Why Triton kernels cannot run on this kind of device here, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed. Install the release that your torch asks for (`pip install triton`)"
    if device_type != "cuda" and not interpreting():
        return f"Triton kernels run on {device_type} tensors only under TRITON_INTERPRET=1"
    return None


def interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@functools.cache
def define(name: str, source: str) -> Any:
    """Triton reads a function's source from its file, so one is kept in the cache."""
    content = source.encode()
    path = cache_directory() / f"{hashlib.sha256(content).hexdigest()[:32]}.py"
    mark_used(path)
    if not path.exists() or path.read_bytes() != content:
        publish(path, content)
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, path, "exec"), namespace)
    return namespace[name]
