"""A model's peak memory, from its traced step and before it has any weights."""
