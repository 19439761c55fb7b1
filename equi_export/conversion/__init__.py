"""Swapping cuEquivariance, e3nn and MACE modules for ours."""
