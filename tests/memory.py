import re
from pathlib import Path


def resident_bytes(field: str) -> int:
    """`field` is VmRSS for the size of this process now, or VmHWM for its peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
