"""The .pt2 file: its manifest, its loader and its input checks."""
