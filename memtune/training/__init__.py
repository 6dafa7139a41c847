"""Training a model in less memory, with the same result.

A step is a sequence of stages. Each is a run of layers with small programs of its own::

    forward:   stage 1 -> stage 2 -> ... -> head: the last layers, the loss and the metrics
                  |          |                |
                store: the stages' inputs, the gradients and the optimizer's state
                  |          |                |
    backward:  stage 1 <- stage 2 <- ... <- the gradient of the head's inputs
    update:    one piece of one weight at a time

`calls` takes the place of a model's `train_function` and its like. At the first batch, `survey`
traces the forward pass, and `planner` chooses a `Schedule` from those that `dividing` offers and
`costs` predicts. `step` runs it, and `watch` measures it.
"""
