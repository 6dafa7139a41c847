"""Training a model in less memory, with the same result.

`functions` takes the place of a model's `train_function` and its like. At the first batch,
`planner` predicts the peak of each way to run the step, and takes the fastest that fits and gives
the same result. There are two ways, which combine: `splitting`, which `independence` must allow,
and `recomputing`, which must pass the check in `equivalence`.
"""
