"""The JAX back end. Nothing outside this package imports JAX."""
