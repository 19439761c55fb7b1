"""The `z_table` of MACE's calculator, for scripts that read it. Importing MACE's own class would take seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ElementTable:
    zs: list[int]

    def __len__(self) -> int:
        return len(self.zs)

    def index_to_z(self, index: int) -> int:
        return self.zs[index]

    def z_to_index(self, atomic_number: int) -> int:
        return self.zs.index(atomic_number)
