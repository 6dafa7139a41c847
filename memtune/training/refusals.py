"""Saying why a step does not fit, and what would help."""

import math

from memtune.backends.steps import Mode
from memtune.budget.limits import AIM, Budget
from memtune.core.spelling import spelled
from memtune.core.units import MIB, format_size
from memtune.training.plan import Plan

_ADVICE = {
    "weights": "Use a smaller model, or keep its weights in 16 bits or quantized.",
    "optimizer state": "Use one of Keras's own optimizers, or train fewer weights, as LoRA does.",
    "gradients": "Train fewer weights, as LoRA does.",
    "input data": "Use a smaller batch.",
    "outputs": "Call predict on parts of the data, and write each part's outputs to disk.",
    "checkpoint": "Save the model after training, and not in a callback.",
    "overhead": "Most of that is the backend's own, and no plan can save it.",
}
_OF_ACTIVATIONS = "Use a smaller batch, or shorter sequences or smaller images."
_OF_THE_REST = "Free what you no longer need before the call."


def explain(
    plan: Plan, budget: Budget, mode: Mode, may_approximate: bool, measured: str | None, peak: int
) -> str:
    """Returns the message for a step whose leanest plan does not fit.

    Args:
        measured: What has happened to that plan, as a predicate, if it has run.
        peak: What it has then been seen to take.
    """
    estimate = plan.estimate
    need, limit = estimate.peak_bytes or 0, budget.describe_model_limit()
    if (
        budget.gpus
        and budget.fits(model=need)
        and not budget.fits(ram=max(peak, estimate.host_bytes or 0))
    ):
        need, limit = estimate.host_bytes or 0, budget.describe_ram_limit()
    way = f"with {plan.summary}" if plan.summary else "as it is"
    parts = sorted(estimate.breakdown.items(), key=lambda item: -item[1])
    listed = ", ".join(f"{name} {mb:.0f}" for name, mb in parts if mb >= 0.5)
    proof = measured or f"needs at least {format_size(estimate.least_bytes or 0)}"
    largest = parts[0][0] if parts else "activations"
    is_of_step = largest in ("activations", "backward pass")
    advice = [_OF_ACTIVATIONS if is_of_step else _ADVICE.get(largest, _OF_THE_REST)]
    if mode is Mode.TEST and is_of_step:
        advice.append("In fit, validation_batch_size sets the size of this batch.")
    if may_approximate and is_of_step:
        advice.append(f"With {spelled('approximate=True')}, batch statistics may be split too.")
    enough = math.ceil(max(need, peak / AIM) / AIM / MIB)
    sentences = [
        f"A batch of {plan.batch_size} does not fit {limit}.",
        f"The smallest peak that can be reached is about {format_size(max(need, peak))}, {way}.",
        f"That plan {proof}, and its predicted parts in MiB are: {listed}.",
        estimate.provenance(),
        *plan.notes,
        f"A budget of {enough} MiB should do.",
        *advice,
    ]
    return " ".join(filter(None, sentences))
