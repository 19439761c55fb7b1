"""Comparing a package with its source model."""
