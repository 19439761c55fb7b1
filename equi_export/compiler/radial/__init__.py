"""The rewrites of radial functions, and of the convolutions that read them."""
