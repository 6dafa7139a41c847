"""The JAX backend. Nothing outside this package imports JAX."""
