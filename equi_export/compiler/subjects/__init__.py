"""The two kinds of thing that can be exported: a potential, and any module under its own signature."""
