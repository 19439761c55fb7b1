"""Grimme's D3 correction, summed over pairs by our own kernels, with torch-dftd's parameters."""
