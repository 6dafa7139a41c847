"""Sending the user's functions, arrays, datasets and Keras objects to another process."""
