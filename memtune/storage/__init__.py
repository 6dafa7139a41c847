"""The project directory: versioned records, atomic writes and the lock. It imports no Keras."""
