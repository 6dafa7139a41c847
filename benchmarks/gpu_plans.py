"""Whether the plans of `memtune.plan` keep to their budgets once XLA has compiled them for an A100.

Nothing runs on a GPU. Each model gets budgets that are shares of its plain step's compiled figure.
The plan is chosen by the estimate alone, as without the CUDA plugin, and then compiled.
A budget for which memtune says that no plan fits is counted apart.

Usage: PYTHONPATH=build/hub build/cuda/bin/python benchmarks/gpu_plans.py [MODEL]...
"""

import dataclasses
import os
import sys

import harness

GPU, SHARES, MIB = "A100-40GB", (0.7, 0.5, 0.3), 2**20
# Those with batch statistics can only be recomputed.
MODELS = (
    *("VGG19", "ResNet50", "MobileNet", "EfficientNetV2B0", "DistilBert", "GPT2", "Gemma", "ViT"),
    *("convolutional-1", "unet-2", "residual-3", "attention-5", "squeeze_and_excite-9"),
)


def side(name):
    import published_models as models

    from memtune.budget.limits import AIM, Budget
    from memtune.errors import NoPlanError
    from memtune.meters.gpu import Gpu
    from memtune.tools import fitting
    from memtune.tools.examples import Example
    from memtune.training.way import Way

    case = next(one for group in models.CASES.values() for one in group if one.name == name)
    example = Example.parse(None, *dataclasses.replace(case, batch_size=1).data(1))
    # One planner serves every budget, so that the model is traced and checked once.
    whole = 2**40
    budget = Budget((Gpu("", GPU, None),), (0,), (whole,))
    arguments = lambda: case.build("auto"), case.batch_size, example, True
    planner = fitting.planner_for(budget, *arguments)
    plain, plans = planner.compiled(Way()).peak_bytes, []
    for share in SHARES:
        limit = share * plain / whole
        try:
            way, plan = planner.choose(AIM * limit, limit)
        except NoPlanError:
            plans.append(None)
            continue
        compiled = planner.compiled(way).peak_bytes
        plans.append((plan.summary, plan.estimate.peak_bytes / plain, compiled / plain))
    harness.report(plain=plain / MIB, plans=plans)


def compare(names):
    kept = []
    for name in names:
        result = harness.run_side(__file__, name)
        print(f"{name}: {result['plain']:.0f} MiB plain")
        for share, plan in zip(SHARES, result["plans"], strict=True):
            if plan is None:
                print(f"  in {share}: no plan")
                continue
            summary, predicted, compiled = plan
            kept.append(compiled <= share)
            figures = f"predicted {predicted:.2f}, compiled {compiled:.2f}"
            print(f"  in {share}: {summary}, {figures}{', OVER' * (not kept[-1])}", flush=True)
    refused = len(names) * len(SHARES) - len(kept)
    print(f"{sum(kept)} of {len(kept)} plans keep to their budget; {refused} budgets have no plan.")


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    if sys.argv[1:2] == ["--side"]:
        side(sys.argv[2])
    else:
        harness.describe_machine()
        compare(sys.argv[1:] or MODELS)
