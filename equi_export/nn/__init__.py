"""The drop-in layers."""
