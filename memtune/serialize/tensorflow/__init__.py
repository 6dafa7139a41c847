"""Sending TensorFlow's objects to another process."""
