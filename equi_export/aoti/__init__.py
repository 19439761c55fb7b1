"""The C++ that is linked into every package."""
