"""Reading a forward pass's jaxpr into nodes."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import core

from memtune.backends import programs
from memtune.backends.programs import Node, Program, Rule

_RULES = programs.rules_from(
    reshape="reshape",
    repeat="broadcast_in_dim concatenate iota tile",
    draw="random_bits random_gamma",
    add="add add_any",
    linear="convert_element_type copy device_put dynamic_slice dynamic_update_slice "
    "gather name neg optimization_barrier pad real reduce_precision rev select_n "
    "sharding_constraint slice split squeeze stack stop_gradient sub transpose unstack",
    product="dot_general mul",
    divide="div",
    sum="reduce_sum",
    other="abs acos acosh and argmax argmin asin asinh atan atan2 atanh bessel_i0e bessel_i1e "
    "bitcast_convert_type cbrt ceil cholesky clamp clz complex conj conv_general_dilated cos cosh "
    "cumlogsumexp cummax cummin cumprod cumsum digamma dot_product_attention_bwd_wrapper "
    "dot_product_attention_fwd_wrapper eigh eq erf erf_inv erfc exp exp2 expm1 fft floor ge gt "
    "igamma igammac imag integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to lu "
    "lu_pivots_to_permutation max min ne nextafter not or polygamma population_count pow qr "
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_window reduce_window_max "
    "reduce_window_min reduce_window_sum reduce_xor rem rnn_fwd round rsqrt scatter scatter-add "
    "scatter-max scatter-min scatter-mul shift_left shift_right_arithmetic shift_right_logical "
    "sign sin sinh sort sqrt square svd tan tanh top_k triangular_solve xor",
)
_ON_MATRICES = frozenset({"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"})
_CALLS = frozenset({"checkpoint", "closed_call", "core_call", "jit", "pjit", "remat", "remat2"})
_SIZES = frozenset({"limit_indices", "new_sizes", "reps", "shape", "sizes", "slice_sizes"})


def trace(function: Callable[..., list[Any]], batch: Sequence[Any], variables: Any) -> Program:
    """See `Steps.trace`."""
    closed = jax.make_jaxpr(lambda *args: function(*args))(*map(_shapes, (batch, variables)))
    given = [Node("", Rule.BATCH, one.shape, "float" in one.dtype) for one in batch]
    held, effects = list(map(programs.of_variable, variables)), list[tuple[int, str]]()
    return Program(given, held, _Reader(effects, 0).read(closed, [*given, *held]), effects)


def _shapes(tensors: Sequence[Any]) -> list[Any]:
    kinds = (jax.dtypes.canonicalize_dtype(one.dtype) for one in tensors)
    return [jax.ShapeDtypeStruct(one.shape, kind) for one, kind in zip(tensors, kinds, strict=True)]


class _Reader:
    def __init__(self, effects: list[tuple[int, str]], layer: int) -> None:
        self._effects, self._layer = effects, layer

    def read(self, closed: Any, arguments: Sequence[Node]) -> list[Node]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        values = dict(zip(jaxpr.constvars, constants, strict=True))

        def look_up(atom: Any, layer: int) -> Node:
            if isinstance(atom, core.Var) and atom in nodes:
                return nodes[atom]
            value = values[atom] if isinstance(atom, core.Var) else atom.val
            return programs.literal(value, atom.aval.shape, _is_float(atom), layer)

        for equation in jaxpr.eqns:
            layer = programs.layer_in(str(equation.source_info.name_stack), self._layer)
            inputs = [look_up(one, layer) for one in equation.invars]
            outputs = _Reader(self._effects, layer).apply(equation, inputs)
            nodes.update(zip(equation.outvars, outputs, strict=True))
        return [look_up(one, self._layer) for one in jaxpr.outvars]

    def apply(self, equation: Any, inputs: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.read(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name in ("custom_jvp_call", "custom_vjp_call"):
            return self._custom(equation, inputs)
        if name == "cond":
            branches = [self.read(one, inputs[1:]) for one in params["branches"]]
            return programs.choice(inputs[0], branches, self._layer)
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "while":
            return self._while(params, inputs)
        if name in ("io_callback", "swap", "addupdate"):
            self._effects.append((self._layer, "changes something outside the model"))
        return self._plain(equation, inputs)

    def _plain(self, equation: Any, inputs: list[Node]) -> list[Node]:
        name, params = equation.primitive.name, equation.params
        rule = _RULES.get(name, Rule.UNKNOWN)
        if name == "reshape" and params["dimensions"] is not None:
            rule = Rule.UNKNOWN
        if name == "split" and len(set(params["sizes"])) == 1:
            rule = Rule.REPEAT
        settings = {
            key: value
            for key, value in params.items()
            if isinstance(value, int | float | str | tuple) and key not in _SIZES
        }

        def compute(place: int, *values: Any) -> Any:
            result = equation.primitive.bind(*values[: len(equation.invars)], **params)
            return result[place] if equation.primitive.multiple_results else result

        along = _along(name, params, inputs)
        if name == "iota":  # It counts up to this, which must not be the batch's size.
            inputs = [programs.literal(params["shape"][params["dimension"]])]
        return [
            Node(
                *(name, rule, one.aval.shape, _is_float(one), inputs, along, (place, settings)),
                layer=self._layer,
                compute=functools.partial(compute, place),
            )
            for place, one in enumerate(equation.outvars)
        ]

    def _custom(self, equation: Any, inputs: list[Node]) -> list[Node]:
        body = equation.params["call_jaxpr"]
        outputs = self.read(body, inputs)
        is_of_jax = "/jax/_src/" in str(body.jaxpr.debug_info.func_src_info).replace("\\", "/")
        if is_of_jax and equation.primitive.name == "custom_jvp_call":  # Such as `relu`.
            return outputs
        variables = [one for one in equation.invars if isinstance(one, core.Var)]
        floats = [one for one in dict.fromkeys(variables) if _is_float(one)]
        others = [one for one in dict.fromkeys(variables) if not _is_float(one)]
        results = [one for one in equation.outvars if _is_float(one)]
        alone = core.Jaxpr([], [*floats, *others], results, [equation], equation.effects)
        run = core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))

        def backward(given: list[Any], rest: list[Any], upstream: list[Any]) -> Any:
            return jax.vjp(lambda *values: run(*values, *rest), *given)[1](upstream)

        shapes = (_shapes([one.aval for one in group]) for group in (floats, others, results))
        pairs = zip([*equation.invars, *equation.outvars], [*inputs, *outputs], strict=True)
        nodes = {one: node for one, node in pairs if isinstance(one, core.Var)}
        arguments = [nodes[one] for one in (*floats, *others)]
        arguments += [programs.gradient_of(nodes[one]) for one in results]
        gradients = self.read(jax.make_jaxpr(backward)(*shapes), arguments)
        return programs.with_custom_gradient(outputs, arguments, gradients)

    def _scan(self, equation: Any, inputs: list[Node]) -> list[Node]:
        """What is scanned over and what is stacked have one more axis than inside the body."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        pairs = zip(body.out_avals, equation.outvars, strict=True)
        carried = sum(inner.ndim == outer.aval.ndim for inner, outer in pairs)
        ranks = zip(body.in_avals, inputs, strict=True)
        whole = sum(inner.ndim == len(outer.shape) for inner, outer in ranks)
        fixed, start = inputs[: whole - carried], inputs[whole - carried : whole]
        slices = [self._scanned(one, one.shape[1:], [(0,)]) for one in inputs[whole:]]

        def turn(state: list[Node]) -> tuple[list[Node], Node]:
            return self.read(body, [*fixed, *state[:carried], *slices]), programs.literal(length)

        ends = programs.loop(start, turn)
        stacked = [self._scanned(one, (length, *one.shape), []) for one in ends[carried:]]
        return [*ends[:carried], *stacked]

    def _scanned(self, node: Node, shape: tuple[int | None, ...], along: list[Any]) -> Node:
        return Node("scan", Rule.LINEAR, shape, node.is_float, [node], along, layer=self._layer)

    def _while(self, params: Any, inputs: list[Node]) -> list[Node]:
        of_test, of_both = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def turn(state: list[Node]) -> tuple[list[Node], Node]:
            [condition] = self.read(params["cond_jaxpr"], [*inputs[:of_test], *state])
            return self.read(params["body_jaxpr"], [*inputs[of_test:of_both], *state]), condition

        return programs.loop(inputs[of_both:], turn)


def _along(name: str, params: Any, inputs: Sequence[Node]) -> list[Collection[int]]:
    def all_but(place: int, *kept: int) -> set[int]:
        return set(range(len(inputs[place].shape))) - set(kept)

    numbers: Any = params.get("dimension_numbers")
    axes: Collection[int] = ()
    if name == "conv_general_dilated":
        is_grouped = params["batch_group_count"] > 1
        return [all_but(0, *[numbers.lhs_spec[0]] * (not is_grouped)), all_but(1)]
    if name == "gather":
        return [numbers.start_index_map, (-1,)]
    if name.startswith("scatter"):
        batching = numbers.scatter_indices_batching_dims
        of_updates = sorted(all_but(2, *numbers.update_window_dims))
        listed = [axis for place, axis in enumerate(of_updates) if place not in batching]
        moved = {*numbers.scatter_dims_to_operand_dims, *numbers.inserted_window_dims}
        windows = sorted(all_but(0, *numbers.inserted_window_dims, *numbers.operand_batching_dims))
        for axis, of_update in zip(windows, numbers.update_window_dims, strict=True):
            moved |= {axis} if inputs[0].shape[axis] != inputs[2].shape[of_update] else set()
        return [moved, all_but(1, *batching), listed]
    if name == "dynamic_update_slice":
        sizes = zip(inputs[0].shape, inputs[1].shape, strict=True)
        axes = [axis for axis, (whole, part) in enumerate(sizes) if whole != part]
    elif name == "pad":
        axes = [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    elif name.startswith("reduce_window"):
        spans = enumerate(zip(params["window_dimensions"], params["padding"], strict=True))
        axes = [axis for axis, (size, padding) in spans if size > 1 or any(padding)]
    elif name == "rev":
        axes = params["dimensions"]
    elif name.startswith("cum") or name in ("sort", "top_k"):
        axes = [params.get("axis", params.get("dimension", -1))]
    elif name == "fft":
        axes = range(-len(params["fft_lengths"]), 0)
    elif name in _ON_MATRICES:
        axes = (-2, -1)
    elif name == "rnn_fwd":  # Its inputs, its two states, its weights and its lengths.
        return [all_but(0, 0), all_but(1, 1), all_but(2, 1), all_but(3)]
    elif name.startswith("dot_product_attention"):
        return [all_but(place, 0) for place in range(len(inputs))]
    return [axes] * len(inputs)


def _is_float(atom: Any) -> bool:
    return bool(jax.numpy.issubdtype(atom.aval.dtype, jax.numpy.inexact))
