"""Training a model in less memory, with the same result.

`functions` takes the place of a model's `train_function` and its like. At the first batch,
`planner` predicts the peak of each way to run the step, and takes the fastest that fits and passes
the check in `equivalence`. There are two ways, which combine: `splitting` and `recomputing`.
"""
