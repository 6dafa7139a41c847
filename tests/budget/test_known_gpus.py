"""Naming a GPU."""

import pytest

from memtune.budget.known_gpus import KNOWN_GPUS, parse_device


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((name, name) for name in KNOWN_GPUS),
        (" CPU\n", "cpu"),
        ("Gpu", "gpu"),
        ("t4", "T4"),
        ("\ufeffTesla T4", "T4"),
        ("nvidia-tesla-t4", "T4"),
        ("T4 16GB", "T4"),
        ("a100 40 gb", "A100-40GB"),
        ("A100_80", "A100-80GB"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("A6000", "RTX-A6000"),
        ("H200 141GB", "H200"),
    ],
)
def test_a_name_is_read_as_shops_and_drivers_write_it(typed, meant):
    assert parse_device(typed) == meant


@pytest.mark.parametrize("typed", ["A10", "H100 NVL", "H100-94GB", "RTX 3090 Ti", "", 0, b"T4"])
def test_an_unknown_name_lists_the_known_ones(typed):
    with pytest.raises(ValueError, match=", ".join(KNOWN_GPUS)):
        parse_device(typed)


def test_a_gpu_that_is_sold_in_two_sizes_needs_its_size():
    with pytest.raises(ValueError, match="Name one of A100-40GB and A100-80GB"):
        parse_device("A100")
