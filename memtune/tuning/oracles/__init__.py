"""Oracles that know about pruned trials: keras-tuner's, Optuna's and the user's own."""
