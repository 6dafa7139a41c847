"""Data, models and code as JSON that is the same on any machine, so that searches can be compared.

The caller describes the arguments of `search`, and a trial describes what it builds and fits.
"""
