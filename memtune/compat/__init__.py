"""Every use of another library's private names, and every patch of one.

The names are used directly, and `versions` words the error if one is gone. A module that every run
needs imports them inside its functions, so that a missing one stops only the work that uses it.
"""
