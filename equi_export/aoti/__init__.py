"""Export: trace, rewrite, compile, verify."""
