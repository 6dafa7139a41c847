"""The TensorFlow backend. Nothing outside this package imports TensorFlow."""
