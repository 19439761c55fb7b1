"""An ASE calculator for a potential, which can stand in for MACE's."""

try:
    from equi_export.ase.calculator import Calculator
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"equi_export.ase needs {error.name}: pip install ase vesin") from error

__all__ = ["Calculator"]
