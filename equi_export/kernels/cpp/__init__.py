"""The C++ dialect: source, compile cache and launch."""
