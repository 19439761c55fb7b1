"""Adapters from model families to the one contract of a potential."""
