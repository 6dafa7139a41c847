"""The TensorFlow back end. Nothing outside this package imports TensorFlow."""
