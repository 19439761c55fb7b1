"""`pair_style equi_export` for LAMMPS: its C++ source, and plugin.py, which compiles it."""
