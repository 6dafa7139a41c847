"""Every use of another library's private names, and every patch of one.

Each such name is a hook of one `features.Feature`, which says what happens when the name is gone.
A module here imports private names inside its functions, so that importing it never fails.
"""
