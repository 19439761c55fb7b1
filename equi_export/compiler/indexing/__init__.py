"""Gathers and sums over edges, however a model spells them, and the rewrites that move or absorb them."""
