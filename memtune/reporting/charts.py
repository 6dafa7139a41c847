"""The charts. Each is a Matplotlib figure that is made without pyplot, so no window opens.

Users' text is drawn with `parse_math=False`, so that dollar signs in it do not start a formula.
"""

import collections
import io
import itertools
import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from memtune.core.result import Reason, Status
from memtune.core.text import as_text
from memtune.core.units import MIB, format_number
from memtune.reporting import influence, progress
from memtune.reporting.project import Objective, Project
from memtune.reporting.view import View, likely_mb, size_mb
from memtune.storage.records import SavedTrial

# These are from Okabe and Ito's palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, _RED, _PALE, _INK = "#0072b2", "#e69f00", "#d55e00", "#9db8cc", "#333333"
_COLOURS = {
    Status.COMPLETED: _BLUE,
    Status.STOPPED: _PALE,
    Status.PRUNED: _ORANGE,
    Status.FAILED: _RED,
}
_WIDE, _HALF = (9.6, 4.4), (6.0, 3.8)
_MOST_LABELS, _MOST_CURVES, _MOST_EFFECTS = 12, 60, 8
_LABEL_PIXELS = 22
_LOG_FROM_RATIO = 6


class _Chart(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show the figure even if pyplot has never been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def score_against_cost(view: View, front: Sequence[str], is_wide: bool = True) -> Figure:
    """Draws the completed and pruned trials, the budget, and a line through the ids in `front`."""
    figure, axes = _new_chart(_WIDE if is_wide else _HALF)
    if not view.scored:
        return _only_text(figure, "No completed trial has a measured peak.")
    points = {trial.trial_id: (view.size(trial), trial.score or 0) for trial in view.scored}
    for status, fill in ((Status.COMPLETED, _PALE), (Status.STOPPED, "none")):
        if own := [points[one.trial_id] for one in view.scored if one.status is status]:
            axes.scatter(*zip(*own, strict=True), color=_PALE, facecolor=fill, label=status.value)
    kind = "latency" if view.unit == "ms" else "size"
    if best := sorted((points[one], one) for one in front if one in points):
        sizes, scores = zip(*(point for point, _ in best), strict=True)
        axes.step(sizes, scores, "o-", where="post", color=_BLUE, label=f"best for its {kind}")
    above = view.objective.direction == "max"
    if pruned := list(map(view.size, view.having(Status.PRUNED))):
        heights, near_the_axis = [0.03] * len(pruned), axes.get_xaxis_transform()
        mark, label = ("x", "pruned") if view.axis else (">", "pruned: at least")
        axes.plot(pruned, heights, mark, color=_ORANGE, transform=near_the_axis, label=label)
    _mark_budget(axes.axvline, view)
    _scale(axes, "x", [*pruned, *(size for size, _ in points.values())], view)
    axes.margins(y=0.12)
    axes.set_xlabel(view.axis_label)
    _label_scores(axes, view.objective)
    _label_points(axes, best, above)
    return _with_legend(figure)


def _label_points(
    axes: Axes, named: Sequence[tuple[tuple[float, float], str]], above: bool
) -> None:
    """Labels the points, starting from the last, and skips any whose label would overlap."""
    axes.autoscale_view()
    style: dict[str, Any] = {"ha": "right", "size": 8, "textcoords": "offset points"}
    last = (math.inf, math.inf)
    for point, name in reversed(named):
        pixel = tuple(axes.transData.transform(point))
        if math.dist(pixel, last) > _LABEL_PIXELS:
            axes.annotate(
                as_text(name), point, (-5, 5 if above else -12), parse_math=False, **style
            )
            last = pixel


def peaks(view: View) -> Figure:
    """Draws each trial's peak, in the order of the search."""
    figure, axes = _new_chart(_HALF)
    places = {trial.trial_id: place for place, trial in enumerate(view.trials)}
    pruned = view.having(Status.PRUNED)
    groups = [
        ("completed", view.having(Status.COMPLETED), _BLUE, ""),
        ("stopped", view.having(Status.STOPPED), _PALE, ""),
        ("pruned: at least", [t for t in pruned if not _is_predicted(t)], _ORANGE, ""),
        (
            "pruned before training: at least",
            list(filter(_is_predicted, pruned)),
            _ORANGE,
            "////",
        ),
        ("failed", view.having(Status.FAILED), _RED, ""),
    ]
    sizes = [size_mb(trial) for _, trials, _, _ in groups for trial in trials]
    if not sizes:
        return _only_text(figure, "No trial has a measured peak.")
    for label, trials, colour, hatch in groups:
        if trials:
            spots, heights = [places[t.trial_id] for t in trials], list(map(size_mb, trials))
            fill = "white" if hatch else colour
            axes.bar(spots, heights, color=fill, edgecolor=colour, hatch=hatch, label=label, lw=0.6)
    _mark_budget(axes.axhline, view)
    _scale(axes, "y", sizes, view)
    named = view.trials[:: -(-len(view.trials) // _MOST_LABELS)]
    labels = [as_text(trial.trial_id) for trial in named]
    axes.set_xticks([places[trial.trial_id] for trial in named], labels, parse_math=False)
    axes.set(xlabel="Trial", ylabel=view.axis_label)
    return _with_legend(figure)


def predicted_against_measured(view: View) -> Figure:
    """Draws each completed trial's predicted peak against its measured peak."""
    figure, axes = _new_chart(_HALF)
    trials = [one for one in view.scored if one.record.model_predicted_bytes]
    if not trials:
        return _only_text(figure, "No completed trial has a prediction.")
    measured = list(map(size_mb, trials))
    predicted = [(one.record.model_predicted_bytes or 0) / MIB for one in trials]
    ends = [0.8 * min(measured + predicted), 1.2 * max(measured + predicted)]
    band = [0.8 * end for end in ends], [1.2 * end for end in ends]
    axes.fill_between(ends, *band, color="0.92", label="within 20%")
    axes.plot(ends, ends, color="0.6", lw=0.8)
    axes.scatter(measured, predicted, color=_BLUE, label="completed")
    for axis in "xy":
        _scale(axes, axis, measured + predicted)
    axes.set(xlabel="Measured peak (MiB)", ylabel="Predicted peak (MiB)", xlim=ends, ylim=ends)
    return _with_legend(figure)


def over_time(view: View) -> Figure:
    """Draws each trial's memory over time. If there are many trials, it draws an even sample."""
    figure, axes = _new_chart(_HALF)
    trials = [one for one in view.trials if one.record.timeline and one.status in _COLOURS]
    if not trials:
        return _only_text(figure, "No trial has a timeline.")
    on_gpu = any(point.gpu_bytes for trial in trials for point in trial.record.timeline)
    labelled = set()
    for trial in trials[:: -(-len(trials) // _MOST_CURVES)]:
        points = trial.record.timeline
        sizes = [((one.gpu_bytes if on_gpu else one.ram_bytes) or 0) / MIB for one in points]
        label = None if trial.status in labelled else trial.status.value
        labelled.add(trial.status)
        seconds = [point.seconds for point in points]
        axes.plot(seconds, sizes, color=_COLOURS[trial.status], alpha=0.6, lw=1, label=label)
    if view.memory_name == "host memory":  # On a GPU, the budget does not include the context.
        _mark_budget(axes.axhline, view)
    what = "GPU memory with the CUDA context" if on_gpu else "Host memory"
    axes.set(
        xlabel="Seconds into the trial", ylabel=f"{what} (MiB)", xlim=(0, None), ylim=(0, None)
    )
    return _with_legend(figure)


def learning_curves(project: Project) -> Figure:
    """Draws every trial's score in each epoch, with a line for each execution."""
    figure, axes = _new_chart(_HALF)
    curves = progress.curves(project)
    if not curves:
        return _only_text(figure, "No epoch has reported the objective.")
    best_id = project.best_id
    groups: dict[tuple[str, str], list[progress.Curve]] = collections.defaultdict(list)
    for trial, curve in sorted(curves, key=lambda one: one[0].trial_id == best_id):
        style = trial.status.value, _COLOURS.get(trial.status, "0.7")
        groups[("best", "black") if trial.trial_id == best_id else style].append(curve)
    for (label, colour), lines in groups.items():
        width = 2 if label == "best" else 0.8
        axes.add_collection(LineCollection(lines, colors=colour, lw=width, label=label))
        axes.plot(*zip(*(line[-1] for line in lines), strict=True), ".", color=colour, ms=4)
    # A trial that diverges would flatten all the others.
    scores = [score for _, curve in curves for _, score in curve]
    usual = np.quantile(scores, 0.9)
    if project.objective.direction == "min" and max(scores) > 3 * usual > 0:
        axes.set_ylim(min(0, *scores), 3 * usual)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set_xlabel("Epoch")
    _label_scores(axes, project.objective)
    return _with_legend(figure)


def best_over_time(project: Project) -> Figure:
    """Draws each trial's score at the time that it ended, and the best so far."""
    figure, axes = _new_chart(_HALF)
    points = progress.scores_over_time(project)
    if not points:
        return _only_text(figure, "No trial has both a score and a time.")
    units = [("Hours", 3600), ("Minutes", 60)]
    name, unit = next((one for one in units if points[-1][0] > 3 * one[1]), ("Seconds", 1))
    times, scores = [seconds / unit for seconds, _ in points], [score for _, score in points]
    best = list(itertools.accumulate(scores, max if project.objective.direction == "max" else min))
    axes.step(times, best, where="post", color=_BLUE, label="best so far")
    axes.update_datalim([(times[0], statistics.median(scores))])
    limits = axes.get_ylim()  # The worst trials would flatten the line.
    axes.scatter(times, scores, color=_PALE, s=12, label="each trial")
    axes.set(xlabel=f"{name} of searching", xlim=(0, None), ylim=limits)
    _label_scores(axes, project.objective)
    return _with_legend(figure)


def _label_scores(axes: Axes, objective: Objective) -> None:
    better = "higher" if objective.direction == "max" else "lower"
    axes.set_ylabel(f"{_short(objective.name)} ({better} is better)", parse_math=False)


def what_drives_memory(view: View) -> Figure:
    """Draws how much each hyperparameter changes the peak."""
    figure, axes = _new_chart(_HALF)
    trials = view.scored + view.having(Status.PRUNED)
    found = influence.find([one.values for one in trials], list(map(likely_mb, trials)))
    if not (found := found[:_MOST_EFFECTS]):
        return _only_text(
            figure, "This needs two more trials than there are varying hyperparameters."
        )
    places = range(len(found))
    bars = axes.barh(places, [one.factor - 1 for one in found], 0.6, left=1, color=_BLUE)
    axes.bar_label(bars, [f"\N{MULTIPLICATION SIGN}{one.factor:.1f}" for one in found], padding=3)
    labels = [f"{_short(one.name)}\n{_short(one.low)} to {_short(one.high)}" for one in found]
    axes.set_yticks(places, labels, parse_math=False, size=9)
    axes.invert_yaxis()
    axes.set(xlabel="Factor on memory, with the others fixed", xlim=(1, 1.15 * found[0].factor))
    return figure


def _is_predicted(trial: SavedTrial) -> bool:
    return trial.record.reason is Reason.PREDICTED


def _short(value: object) -> str:
    text = "inactive" if value is None else as_text(value)
    return text if len(text) <= 24 else f"{text[:23]}\N{HORIZONTAL ELLIPSIS}"


def _new_chart(size: tuple[float, float]) -> tuple[Figure, Axes]:
    figure = _Chart(size, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _only_text(figure: Figure, text: str) -> Figure:
    figure.axes[0].set_axis_off()
    figure.set_figheight(1)
    figure.text(0.5, 0.5, textwrap.fill(text), ha="center", va="center", color="0.4")
    return figure


def _with_legend(figure: Figure) -> Figure:
    columns = 4 if figure.get_figwidth() > _HALF[0] else 3
    figure.legend(loc="outside upper center", ncols=columns, frameon=False, fontsize=9)
    return figure


def _mark_budget(draw_line: Any, view: View) -> None:
    if view.budget:
        figure = format_number(view.budget) if view.axis else f"{view.budget:.0f}"
        draw_line(view.budget, color=_INK, ls="--", lw=1, label=f"budget, {figure} {view.unit}")


def _scale(axes: Axes, name: str, sizes: Sequence[float], view: View | None = None) -> None:
    """Makes an axis logarithmic if its sizes are far apart, and labels it with plain numbers."""
    sizes = [*sizes, *([view.budget] if view and view.budget else [])]
    if (ratio := max(sizes) / min(sizes)) > _LOG_FROM_RATIO:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if ratio < 1000 else (1,)))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(ticker.NullFormatter())
