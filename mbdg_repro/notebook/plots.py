"""One look for every figure, and plots of computed estimates."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

PALETTE = sns.color_palette("colorblind")
COLOURS = {
    "erm": PALETTE[7],
    "irm": PALETTE[6],
    "dann": (0.40, 0.24, 0.08),
    "cdann": (0.12, 0.12, 0.36),
    "mbdg": PALETTE[0],
    "mbda": PALETTE[1],
    "mbdg-da": PALETTE[9],
    "mbdg-reg": PALETTE[4],
    "munit": PALETTE[0],
    "augmix": PALETTE[8],
    "ddg": PALETTE[2],
    "ddg-aug": PALETTE[3],
    "ddg-released": (0.0, 0.36, 0.26),
    "ddg-aug-released": (0.55, 0.16, 0.0),
    "erm-paired": (0.33, 0.33, 0.33),
}
"""The other baselines share one colour, and are only drawn where a label stands beside each."""
LINE_STYLES = ("-", "--", "-.")
REFERENCE = {"color": "0.15", "linestyle": ":", "linewidth": 1.2}
"""The style of a line that marks a margin, a ceiling or an exact answer."""
PUBLISHED: dict[str, Any] = {
    "marker": "D",
    "color": "0.1",
    "markersize": 5,
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "linestyle": "",
}


def colour(algorithm: str) -> tuple[float, float, float]:
    return COLOURS.get(algorithm, PALETTE[5])


def use_theme() -> None:
    sns.set_theme(
        context="notebook",
        style="whitegrid",
        palette=PALETTE,
        font="DejaVu Sans",
        font_scale=0.85,
        rc={
            "figure.constrained_layout.use": True,
            "figure.dpi": 96,
            "savefig.dpi": 150,
            "grid.color": "0.92",
            "pdf.fonttype": 42,
        },
    )


def plain(text: object) -> str:
    """`text` as a label that Matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def bars(ax: Axes, summary: pd.DataFrame, digits: int = 1, wrap: bool = True) -> None:
    """One bar for each row of a summary, with its standard error. Prior knowledge is hatched.

    A diamond marks the row's "published" value, if it has one. Our numbers then stand in a column
    of their own, since a number beside a diamond reads as the diamond's.
    """
    ax.barh(
        [plain(label).replace(" (", "\n(" if wrap else " (") for label in summary["label"]],
        summary["mean"],
        xerr=summary["stderr"].fillna(0) if summary["stderr"].notna().any() else None,
        color=[colour(algorithm) for algorithm in summary["algorithm"]],
        hatch=["//" if "known G" in label else "" for label in summary["label"]],
        height=0.7,
    )
    has_published = "published" in summary and summary["published"].notna().any()
    if has_published:
        ax.plot(summary["published"].astype(float), range(len(summary)), **PUBLISHED)
    if has_published and summary["mean"].notna().any():
        _write_in_column(ax, "← ours   ", -1)  # the spaces keep the next panel away
    ends = summary["mean"] + summary["stderr"].fillna(0)
    for place, (mean, end) in enumerate(zip(summary["mean"], ends, strict=True)):
        if np.isnan(mean):
            continue
        text = f"{mean:z.{digits}f}"
        if has_published:
            _write_in_column(ax, text, place)
        else:
            _write_beside(ax, text, end, place)
    ax.set_ylim(len(summary) - 0.4, -0.6)
    ax.grid(visible=False, axis="y")


def _write_beside(ax: Axes, text: str, end: float, place: int) -> None:
    """Beyond the bar and its error. The number of a negative bar stands right of 0."""
    ax.annotate(text, (max(end, 0), place), (6, 0), textcoords="offset points", va="center")


def _write_in_column(ax: Axes, text: str, place: int) -> None:
    right_edge = ax.get_yaxis_transform()
    ax.annotate(text, (1, place), (4, 0), right_edge, "offset points", va="center")


def bars_by_domain(summary: pd.DataFrame, digits: int = 1, **axis: Any) -> Figure:
    """`bars` with a panel for each domain, and the same rows in all. `axis` is set on each."""
    values = [name for name in ("mean", "published") if name in summary]
    measured = summary.dropna(subset=values, how="all")
    rows = measured.drop_duplicates("label")[["label", "algorithm"]]
    parts = measured.groupby("domain", sort=False)
    size = (3 + min(7.5, 3.5 * parts.ngroups), 1.3 + 0.27 * len(rows))
    figure, axes = plt.subplots(1, parts.ngroups, figsize=size, sharey=True, squeeze=False)
    for ax, (domain, part) in zip(axes[0], parts, strict=True):
        bars(ax, rows.merge(part, how="left"), digits, wrap=False)
        ax.set(title=plain(domain), **axis)
    add_key_to_published(figure)
    return figure


def gain_bars(gains: pd.DataFrame) -> Figure:
    """`bars_by_domain` of paired gains over ERM, on one scale with room for their numbers."""
    errors = gains["stderr"].fillna(0)
    low = min(0, (gains["mean"] - errors).min())
    high = max(0, (gains["mean"] + errors).max())
    room = high - low + 1
    return bars_by_domain(gains, xlabel="points over ERM", xlim=(low - room / 20, high + room / 2))


def add_key_to_published(figure: Figure) -> None:
    """Add a key to the published values, if any of the figure's `bars` have diamonds."""
    diamonds = [line for ax in figure.axes for line in ax.lines if line.get_marker() == "D"]
    if diamonds:
        has_bars = any(np.isfinite(bar.get_width()) for ax in figure.axes for bar in ax.patches)  # type: ignore[attr-defined]
        text = "published, at full size" + " (the bars are ours)" * has_bars
        figure.legend(diamonds[:1], [text], loc="outside upper right", frameon=False)


def accuracy_bars(numbers: pd.DataFrame) -> Figure:
    """A table's numbers, for each held-out domain and for their average."""
    shown = numbers[numbers["kind"].isin(["domain", "average", "published"])]
    return bars_by_domain(shown, xlabel="accuracy (%)", xlim=(0, 118), xticks=(0, 50, 100))


def lines(ax: Axes, frame: pd.DataFrame, value: str) -> None:
    """`value` against the step for each label: the mean over trials, and their range."""
    for algorithm, family in frame.dropna(subset=value).groupby("algorithm", sort=False):
        labelled = family.groupby("label", sort=False)
        for (label, rows), style in zip(labelled, cycle(LINE_STYLES), strict=False):
            over = rows.groupby("step")[value].agg(["mean", "min", "max"])
            shade = colour(algorithm)
            ax.plot(over.index, over["mean"], style, color=shade, label=plain(label))
            ax.fill_between(over.index, over["min"], over["max"], color=shade, alpha=0.15, lw=0)
    ax.set_xlabel("training step")


def rows_of(images: ArrayLike, groups: ArrayLike, count: int) -> NDArray[np.float64]:
    """(N, C, H, W) images → a grid with a row for each of `count` groups. Gaps are NaN."""
    pictures = np.asarray(images)
    rows = np.asarray(groups)
    grid = np.full((count, np.bincount(rows, minlength=1).max(), *pictures.shape[1:]), np.nan)
    for row in range(count):
        grid[row, : (rows == row).sum()] = pictures[rows == row]
    return grid


def image_grid(
    ax: Axes, images: ArrayLike, rows: Sequence[object], columns: Sequence[object]
) -> None:
    """(R, K, C, H, W) images as a labelled grid: floats in [0, 1], or 8-bit.

    Two channels are shown as red and green. A cell of NaN is left blank.
    """
    grid = np.asarray(images)
    grid = grid / 255 if grid.dtype == np.uint8 else grid.astype(float)
    if grid.shape[2] == 2:
        grid = np.concatenate([grid, 0 * grid[:, :, :1]], axis=2)
    gap = max(1, grid.shape[-1] // 20)
    grid = np.pad(grid, [(0, 0)] * 3 + [(0, gap)] * 2, constant_values=1)
    count_down, count_across, _, height, width = grid.shape
    picture = grid.transpose(0, 3, 1, 4, 2).reshape(count_down * height, count_across * width, -1)
    picture = np.nan_to_num(picture, nan=1).clip(0, 1)
    ax.imshow(np.broadcast_to(picture, (*picture.shape[:2], 3)), interpolation="nearest")
    ax.set_xticks((np.arange(count_across) + 0.5) * width - 1, map(plain, columns))
    ax.set_yticks((np.arange(count_down) + 0.5) * height - 1, map(plain, rows))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.xaxis.set_label_position("top")
    ax.grid(visible=False)
    ax.spines[:].set_visible(False)
