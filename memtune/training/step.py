"""Running a step as a `Schedule` says.

The model's own Python code runs for each batch, and is not compiled. Where it comes to a stage, the
stage's programs run instead, as one operation with a gradient of its own. So the backend's
differentiation joins the stages, whatever a subclass does between them.
"""

import contextlib
import dataclasses
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import keras

from memtune.backends.scopes import RecordingScope, current_value
from memtune.backends.steps import Changed, Mode, PassBack, Tensors, is_float
from memtune.compat import keras_optimizers, keras_steps
from memtune.core import interrupts
from memtune.training import undoing
from memtune.training.gradients import Gradients
from memtune.training.graphs import Graph
from memtune.training.head import Head
from memtune.training.layout import Layout, size_of
from memtune.training.offloading import OptimizerState
from memtune.training.plan import Schedule, Span
from memtune.training.spans import Layers, layers_of
from memtune.training.stage import Backward, Stage, is_in_a_stage
from memtune.training.store import Block, Store
from memtune.training.survey import Call, Kind, Survey, is_followed
from memtune.training.updates import updater_for

_OFFLOADED_FROM_BYTES = 2**16
_DIFFERS = "it does not call its layers as it did when it was traced"


class _HeadIsNext(BaseException):
    """Leaves the model's call, with the head's inputs. Keras would catch an `Exception`."""


class _Failure(BaseException):
    """Takes a stage's exception out of the model's call, where Keras would make a new one of it."""


class Stages:
    """Makes each stage once, so that what is shown of it while planning holds when it runs."""

    def __init__(self, survey: Survey, after_program: Callable[[], None]) -> None:
        self.survey, self._after_program = survey, after_program
        self._stages: dict[Span, tuple[Stage, Layers]] = {}
        self._heads: dict[Span, Head] = {}

    def stage(self, span: Span) -> tuple[Stage, Layers]:
        """Returns a stage that is recomputed."""
        if span not in self._stages:
            layers = layers_of(self.survey, span)
            variables = list(layers.variables.values())
            stage = Stage(
                self.survey,
                lambda given, _: layers.function(given),
                variables,
                span,
                self._after_program,
            )
            self._stages[span] = stage, layers
        return self._stages[span]

    def head(self, span: Span) -> Head:
        """Returns a head."""
        if span not in self._heads:
            self._heads[span] = Head(self.survey, span, self._after_program)
        return self._heads[span]


class StagedStep:
    """Takes a batch, does what the model's step would, and returns its logs or outputs.

    Attributes:
        is_atomic: Whether it changes nothing until its backward pass has ended.
        is_offloading: Whether the optimizer's state is offloaded.
        has_changed_model: Whether the last call may have, if it raised an exception.
    """

    def __init__(
        self, made: Stages, schedule: Schedule, state: OptimizerState, store: Store
    ) -> None:
        survey = self._survey = made.survey
        self._steps, self._model, self.schedule = survey.steps, survey.model, schedule
        self._stages = {one.calls[0]: made.stage(one) for one in schedule.stages}
        self._head = made.head(schedule.head) if schedule.head else None
        self._head_start = schedule.head.calls[:1] if schedule.head else ()
        starts = (survey.calls[one] for one in (*self._stages, *self._head_start))
        self._opened = {one for call in starts if call.parent for one in call.parent.ancestors()}
        self._unknown = dataclasses.replace(survey.calls[0])
        self._state, self._store = state, store
        self._weights = list(filter(survey.is_trained, self._model.trainable_weights))
        self._between = self._variables_between(survey.calls[0])
        self._updaters: dict[int, Callable[[Gradients], None]] = {}
        self._gradients: Gradients | None = None
        self._token: Any = None
        self._own_step = self._steps.of_step(self._model, survey.mode)
        self.is_atomic = not survey.is_own and (
            self._head is not None or survey.mode is Mode.PREDICT
        )
        self.is_offloading, self.has_changed_model = bool(schedule.piece_bytes), False

    def _variables_between(self, call: Call) -> dict[int, Any]:
        """Returns the variables that are used outside the stages."""
        if call not in self._opened and call.parent:
            is_staged = any(call.number in one.calls for one in self.schedule.spans)
            return {} if is_staged or call.kind is Kind.LOSS else call.variables
        inside = map(self._variables_between, call.children)
        return call.own_variables | {key: one for each in inside for key, one in each.items()}

    def __call__(self, batch: Any) -> Any:
        """Raises `Changed` if the step no longer does what was planned for."""
        self.has_changed_model = not self.is_atomic
        restore = undoing.saving_all_but_variables(self._steps, self._model)
        try:
            return self._run_with_head(batch) if self._head else self._run_own(batch)
        except BaseException as error:
            if not self.has_changed_model:
                restore()
                with keras.StatelessScope():  # It gives any variable that is new its value.
                    pass
            if isinstance(error, _Failure):
                traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
                raise error.args[0] from error.args[0].__cause__
            raise
        finally:
            self._gradients = self._token = None

    def _update(self, optimizer: Any, gradients: Gradients) -> None:
        if id(optimizer) not in self._updaters:
            self._updaters[id(optimizer)] = updater_for(
                *(self._steps, self._model, optimizer, self._weights),
                *(self._state, self.schedule.piece_bytes),
            )
        with interrupts.held():  # Half an update would leave weights that no step has made.
            self._updaters[id(optimizer)](gradients)

    def _run_own(self, batch: Any) -> Any:
        """The model's own step gets its gradients as usual, and they are applied piece by piece."""

        def applying(optimizer: Any) -> Callable[..., None]:
            def apply(found: Tensors, weights: Tensors | None = None) -> None:
                gradients = Gradients(self._steps, None)
                weights = weights or keras_optimizers.weights_of(optimizer)
                for pair in zip(weights, found, strict=True):
                    gradients.add(*pair)
                self._update(optimizer, gradients)

            return apply

        with self._following(), contextlib.ExitStack() as stack:
            stack.enter_context(keras_steps.calling_in_stateless_calls())
            for one in self._state.optimizers if self.schedule.piece_bytes else ():
                stack.enter_context(keras_optimizers.replacing_apply(one, applying(one)))
            return self._own_step(batch)

    def _run_with_head(self, batch: Any) -> Any:
        steps, model, head = self._steps, self._model, self._head
        assert head is not None
        if self._weights:
            self._gradients = Gradients(steps, self._store if self.schedule.piece_bytes else None)
        gradients = self._gradients
        between = list(filter(self._survey.is_trained, self._between.values()))
        keras_steps.clear_losses(model)
        with RecordingScope() as scope:
            (inputs, earlier), floats, watched, pass_back = self._forward(head, batch, between)
            logs, found = head.run(
                inputs, batch, earlier, [floats[at] for at in watched], gradients
            )
            upstream = list(map(dict(zip(watched, found, strict=True)).get, range(len(floats))))
            del inputs, earlier, floats, found
            if gradients and watched:
                for pair in zip(between, pass_back(upstream)[1:], strict=True):
                    gradients.add(*pair)
            del upstream, pass_back
        self.has_changed_model = True
        for variable in scope.assigned.values():
            variable.assign(scope.value_of(variable))
        if gradients:
            self._update(model.optimizer, gradients)
        return model.get_metrics_result() if logs is None else logs

    def _forward(
        self, head: Head, batch: Any, between: Tensors
    ) -> tuple[Any, Tensors, list[int], PassBack]:
        """Runs the model up to its head.

        Returns:
            The head's inputs with the earlier losses, the floats in those, which of them need
            gradients, and the backward pass from there.
        """
        steps, found = self._steps, list[Any]()
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]

        def require_known(variable: Any) -> None:
            if variable.trainable and id(variable) not in self._between:
                raise Changed(f"it has begun to use {variable.path}")

        def run(sources: Tensors) -> tuple[Tensors, Any]:
            self._token = sources[0]
            with (
                RecordingScope(zip(between, sources[1:], strict=True), require_known) as scope,
                keras_steps.noting_losses() as losses,
                self._following(),
            ):
                try:
                    inputs = keras_steps.call(self._model, x, self._survey.mode is Mode.TRAIN)
                except _HeadIsNext as reached:
                    [inputs] = reached.args
                else:
                    if self._head_start:
                        raise Changed(_DIFFERS)
            head.layers.require_as_traced(Layout.split(steps, inputs)[0])
            layout, tensors = Layout.split(steps, (inputs, losses))
            floats = list(filter(is_float, tensors))
            watched = [at for at, one in enumerate(floats) if steps.is_watched(one)]
            found[:] = layout, list(map(is_float, tensors)), watched, list(scope.assigned.values())
            others = [one for one in tensors if not is_float(one)]
            return floats, (others, list(map(scope.value_of, scope.assigned.values())))

        sources = [
            keras.ops.zeros(()),
            *(steps.read(keras_steps.stored_value(one)) for one in between),
        ]
        if self._gradients:
            floats, (others, new), pass_back = steps.vjp(run, sources)
        else:
            with steps.without_gradients():
                (floats, (others, new)), pass_back = run(sources), list
        layout, kinds, watched, assigned = found
        for variable, value in zip(assigned, new, strict=True):
            variable.assign(value)
        groups = {True: iter(floats), False: iter(others)}
        given = layout.join([next(groups[kind]) for kind in kinds])
        floats = list(filter(is_float, Layout.split(steps, given)[1]))
        return given, floats, watched, pass_back

    # Following the model's calls.

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        self._thread, self._walk = threading.get_ident(), [(self._survey.calls[0], [0])]
        with (
            keras_steps.around_layers(self._call_layer),
            keras_steps.around_graphs(self._run_graph),
        ):
            yield

    def _is_following(self) -> bool:
        is_here = threading.get_ident() == self._thread and not is_in_a_stage()
        return is_here and self._walk[-1][0] in self._opened

    def _next(self, kind: Kind, operation: Any) -> Call:
        around, count = self._walk[-1]
        call = around.children[count[0]] if count[0] < len(around.children) else None
        if call is None or call.kind is not kind:
            raise _Failure(Changed(_DIFFERS))
        if (call.operation.function if kind is Kind.GRAPH else call.operation) is not operation:
            raise _Failure(Changed(_DIFFERS))
        count[0] += 1
        return call

    def _entry(self, layer: Any, given: Any) -> Call | None:
        """A step of the model's own may call its layers in any order, and new ones run as usual."""
        key = Layout.split(self._steps, given)[0].key
        alike = (one for one in self._survey.calls[0].children if one.operation is layer)
        return next((one for one in alike if one.inputs and one.inputs.layout.key == key), None)

    @contextlib.contextmanager
    def _inside(self, call: Call) -> Iterator[None]:
        self._walk.append((call, [0]))
        try:
            yield
        finally:
            self._walk.pop()

    def _call_layer(self, run: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_following() and is_followed(self._walk[-1][0], self._steps, args, kwargs)):
            return run(layer, *args, **kwargs)
        if self._survey.is_own and len(self._walk) == 1:
            if (call := self._entry(layer, (args, kwargs))) is None:
                with self._inside(self._unknown):
                    return run(layer, *args, **kwargs)
        else:
            call = self._next(Kind.LAYER, layer)
        if call.number in self._head_start:
            raise _HeadIsNext((args, kwargs))
        if call.number not in self._stages:
            with self._inside(call):
                return run(layer, *args, **kwargs)
        if len(self._walk) == 1:
            keras_steps.clear_losses(layer)
        return self._run_stage(*self._stages[call.number], (args, kwargs))

    def _run_graph(self, function: Any, inputs: Any, wrap: Callable[[Any], Any]) -> Tensors | None:
        if not self._is_following() or len(self._walk) == 1:
            return None
        call = self._next(Kind.GRAPH, function)
        graph: Graph = call.operation
        tensors, place = graph.start(inputs), 0
        while place < len(graph.nodes):
            node, places = call.children[place], range(place, place + 1)
            if self._head and node.number in self._head_start:
                raise _HeadIsNext([tensors[key] for key in self._head.layers.keys])
            if node.number in self._stages:
                stage, layers = self._stages[node.number]
                results = self._run_stage(stage, layers, [tensors[key] for key in layers.keys])
                tensors.update(zip(layers.results, results, strict=True))
                graph.drop(places := layers.places, tensors)
                del results
            else:
                with self._inside(node):
                    graph.run(places, tensors)
            place = places.stop
        return [tensors[key] for key in graph.outputs]

    def _run_stage(self, stage: Stage, layers: Layers, given: Any) -> Any:
        try:
            return self._attach(stage, layers, given)
        except Exception as error:
            raise _Failure(error) from None

    def _attach(self, stage: Stage, layers: Layers, given: Any) -> Any:
        steps, gradients, scope = self._steps, self._gradients, keras_steps.open_scope()
        layout, inputs = Layout.split(steps, given)
        layers.require_as_traced(layout)
        values = [self._value_of(one, scope) for one in stage.variables]
        trained = [at for at, one in enumerate(stage.variables) if self._survey.is_trained(one)]
        weights = tuple(at for at in trained if gradients or steps.is_watched(values[at]))
        wanted = tuple(
            at for at, one in enumerate(inputs) if is_float(one) and steps.is_watched(one)
        )
        # Every tensor that is followed must pass through the operation, to have a real value in it.
        everything = [*inputs, *values]
        count, results = len(inputs), list[Any]()
        passing = {count + at for at in trained} if gradients else set()
        followed = [
            at for at, one in enumerate(everything) if at not in passing and steps.is_watched(one)
        ]

        def forward(real: Tensors) -> tuple[Tensors, PassBack]:
            new = dict(zip(followed, real, strict=False))
            now = [new.get(at, one) for at, one in enumerate(everything)]
            everything.clear()
            at_start = steps.random_state()
            result = stage.run(layout, now[count:], now[:count])
            floats = list(map(is_float, result.tensors))
            kept: list[Any] = [self._keeping(now[:count]), now[count:]] if wanted or weights else []
            results.append(result)
            outputs = list(filter(is_float, result.tensors))

            def backward(upstream: Tensors) -> Tensors:
                load, old = kept
                found = Gradients(steps, None) if gradients is None else gradients
                if gradients:  # A step of the model's own may pass through here twice.
                    kept.clear()
                each, at_end = iter(upstream), steps.random_state()
                asked = Backward(
                    *([next(each) if one else None for one in floats], weights, wanted),
                    collect=lambda place, gradient: found.add(stage.variables[place], gradient),
                )
                steps.set_random_state(at_start)
                of_inputs = dict(
                    zip(wanted, stage.run(layout, old, load(), asked).gradients, strict=True)
                )
                steps.set_random_state(at_end)
                for place in () if gradients else weights:
                    of_inputs[count + place] = found.tensor(stage.variables[place])
                return [*map(of_inputs.get, followed), *[None] * has_token]

            return outputs, backward

        # The weights' gradients go past the backend, which must still find the stage on its way.
        has_token = bool(gradients and weights)
        sources = [*(everything[at] for at in followed), *[self._token] * has_token]
        outputs = iter(steps.custom_gradient(forward, sources) if sources else forward([])[0])
        result = results.pop()
        for leaf, had, has in zip(
            keras.tree.flatten(given), layout.masks, stage.masks_left[layout.key], strict=True
        ):
            if had and not has:
                keras_steps.set_mask(leaf, None)
        for place, value in result.updates.items():
            stage.variables[place].assign(value)
        tensors = [next(outputs) if is_float(one) else one for one in result.tensors]
        returned, losses = result.layout.join(tensors)
        for layer, loss in losses:
            keras.Layer.add_loss(layer, loss)
        return returned

    def _value_of(self, variable: Any, scope: Any) -> Any:
        steps = self._steps
        if self._gradients and variable.trainable:
            return steps.read(keras_steps.stored_value(variable))
        value = current_value(variable, scope)
        is_assigned = id(variable) in self._survey.calls[0].assigned
        return steps.copy(value) if is_assigned else steps.read(value)

    def _keeping(self, tensors: Tensors) -> Callable[[], Tensors]:
        """Returns what gives a stage's inputs back for its backward pass."""
        steps, keys = self._steps, list(map(id, tensors))
        kept: dict[int, Any] = dict(zip(keys, tensors, strict=True))
        for key, one in kept.items():
            if self.schedule.offloads_inputs and size_of(one) >= _OFFLOADED_FROM_BYTES:
                kept[key] = self._store.put(steps.to_array(one))
        writes = {
            key: steps.version(one) for key, one in kept.items() if not isinstance(one, Block)
        }

        def load() -> Tensors:
            if any(steps.version(kept[key]) != count for key, count in writes.items()):
                raise Changed("it writes to a tensor that a layer has read")
            loaded = {
                key: one.tensor(steps) if isinstance(one, Block) else one
                for key, one in kept.items()
            }
            return [loaded[key] for key in keys]

        return load
