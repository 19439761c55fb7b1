"""The rewrite that lets a potential's backward pass give the heat flux."""
