"""Measures RAM and GPU memory. Nothing here imports Keras or starts a device."""
