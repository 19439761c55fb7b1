"""Reads a cubin: its registers, and its machine instructions (SASS) in blocks that run from start to end."""

import dataclasses
import re
import subprocess
import tempfile

import triton


@dataclasses.dataclass
class Block:
    instructions: list  # each an opcode and its line in the kernel's source
    depth: int  # how many loops it is in
    is_loop: bool = False  # by itself


def _dump(tool, cubin, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run([tool.path, *flags, file.name], capture_output=True, text=True, check=True).stdout


def usage_of(cubin):
    report = _dump(triton.knobs.nvidia.cuobjdump, cubin, "-res-usage")
    found = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {"registers": found["REG"], "spilled_bytes": found["STACK"] + found["LOCAL"]}


def blocks_of(cubin):
    """A block ends at a jump, or before a place that is jumped to. A jump backward closes a loop."""
    blocks, labels, loops, line = [Block([], 0)], {}, {}, 0
    for text in _dump(triton.knobs.nvidia.nvdisasm, cubin, "--print-code", "--print-line-info-inline").splitlines():
        if found := re.match(r"\s*//## File .* line (\d+)", text):
            line = int(found[1])
        elif found := re.match(r"(\.L\w+):", text):
            labels[found[1]] = len(blocks)
            blocks.append(Block([], 0))
        elif found := re.match(r"\s*/\*\w+\*/\s+(?:@!?U?P\w+ )?(\w+)(?:.*`\((\.L\w+)\))?", text):
            opcode, target = found.groups()
            if opcode == "BRA" and labels.get(target) == len(blocks) - 1 and not blocks[-1].instructions:
                break  # a jump to itself, and padding, follow the last instruction
            blocks[-1].instructions.append((opcode, line))
            if opcode == "BRA" and target in labels:
                loops[labels[target]] = len(blocks)
            if opcode in ("BRA", "EXIT", "RET"):
                blocks.append(Block([], 0))
    for first, end in loops.items():
        blocks[first].is_loop = end == first + 1
        for block in blocks[first:end]:
            block.depth += 1
    return [block for block in blocks if block.instructions]
