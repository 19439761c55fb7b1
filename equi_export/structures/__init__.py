"""Structures in and out of a potential's package: neighbour lists, extra inputs and batches."""
