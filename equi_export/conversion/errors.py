"""How a builder declines a module."""


class NotConvertible(Exception):
    """The module has to stay as it is. The message completes "left as it is because ..."."""
