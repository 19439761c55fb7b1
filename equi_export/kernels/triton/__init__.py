"""The Triton dialect: launch plan, source, row grouping and torch op."""
