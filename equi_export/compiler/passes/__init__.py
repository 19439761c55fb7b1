"""Rewrites of the traced energy of a frozen potential."""
