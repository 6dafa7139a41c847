"""Which tensors are left once XLA has fused a step's operations."""

from hypothesis import given
from hypothesis import strategies as st

from memtune.backends.dataflow import Buffer, Operation, Role
from memtune.estimation import fusion, liveness


def graph(*lines):
    """Takes each operation as its name, its role, and the names of those that it reads."""
    made = {}
    for name, role, *sources in lines:
        after = [made[one] for one in sources]
        reads = list(dict.fromkeys(buffer for one in after for buffer in one.writes))
        made[name] = Operation(name, reads, [Buffer(100, name)], after, role=role)
    return list(made.values())


def stored(operations):
    return [one.name for each in fusion.fuse(operations, True) for one in each.writes]


def test_a_chain_is_stored_only_where_a_library_reads_it():
    assert stored(
        graph(
            ("convolve", Role.LIBRARY),
            ("scale", Role.ELEMENTWISE, "convolve"),
            ("unused", Role.LIBRARY, "scale"),
            ("shift", Role.ELEMENTWISE, "scale"),
            ("next", Role.LIBRARY, "shift"),
        )
    ) == ["convolve", "shift", "next"]


def test_a_result_with_two_readers_is_computed_twice_unless_it_is_costly():
    def with_middle(role):
        readers = [(name, Role.REDUCTION, "middle") for name in ("mean", "max")]
        last = ("end", Role.LIBRARY, "mean", "max")
        return stored(graph(("x", Role.LIBRARY), ("middle", role, "x"), *readers, last))

    assert "middle" not in with_middle(Role.ELEMENTWISE)
    assert "middle" in with_middle(Role.COSTLY)


def test_the_zeros_of_a_scatter_are_there_from_the_start():
    lines = ("x", Role.LIBRARY), ("gradient", Role.SCATTER, "x"), ("end", Role.LIBRARY, "gradient")
    assert stored(graph(*lines)) == ["gradient", "x", "end"]


@given(st.data())
def test_every_tensor_is_written_once_before_it_is_read_and_is_freed(data):
    roles = st.sampled_from([one for one in Role if one is not Role.VIEW])
    lines = [("0", Role.LIBRARY)]
    for number in range(1, data.draw(st.integers(1, 20))):
        sources = data.draw(st.sets(st.integers(0, number - 1), max_size=3))
        lines.append((str(number), data.draw(roles), *map(str, sorted(sources))))
    kernels, written = fusion.fuse(graph(*lines), data.draw(st.booleans())), set()
    for kernel in kernels:
        assert written >= set(kernel.reads)
        assert not written & set(kernel.writes)
        written.update(kernel.writes)
    assert not any(dict(liveness.likely_events(kernels)).values())
