"""Running CPU convolutions, and the ops around them, for one tile of atoms at a time."""
