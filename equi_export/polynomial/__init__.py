"""What is computed, as frozen, hashable data, and its derivatives."""
