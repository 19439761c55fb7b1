"""From a module to one graph of ATen ops with free sizes."""
