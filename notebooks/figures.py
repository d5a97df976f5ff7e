"""The notebooks' look, and the kinds of picture that several of them draw."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator

COLOURS = BLUE, ORANGE, GREEN, RED, PURPLE, GREY = (
    "#2f6db3",
    "#e08a1e",
    "#2f9469",
    "#c8453c",
    "#8560b5",
    "#7d8590",
)
TINTS = "#cfe0f5", "#fbe3bf", "#cbebdc", "#f6d2ce", "#e2d7f1", "#e4e7eb"
WIDTH = 9  # inches

plt.rcParams.update(
    {
        "axes.prop_cycle": plt.cycler(color=COLOURS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "font.size": 10,
        "image.cmap": "Blues",
        "legend.frameon": False,
    }
)
np.set_printoptions(
    precision=3, suppress=True, linewidth=110, legacy="1.25" if np.__version__ >= "2" else False
)


def panels(n: int = 1, height: float = 3, **options: object) -> Axes | np.ndarray:
    """A row of n plots, as wide as the page."""
    return plt.subplots(1, n, figsize=(WIDTH, height), layout="constrained", **options)[1]


def visible(text: str | bytes) -> str:
    """A token as a label: spaces and line ends show, and a dollar sign starts no formula."""
    text = text.decode(errors="backslashreplace") if isinstance(text, bytes) else text
    return text.replace(" ", "·").replace("\n", "↵").replace("$", r"\$")


def boxes(rows: Sequence[tuple[str, Sequence[tuple[str, float, int]]]], title: str = "") -> None:
    """Named rows of boxes. A box is its label, its width and the number of its tint."""
    ax = panels(height=0.42 * len(rows) + 0.4)
    for y, (_, row) in enumerate(rows):
        x = 0.0
        for label, width, tint in row:
            ax.add_patch(
                Rectangle((x, y - 0.42), width, 0.84, fc=TINTS[tint % len(TINTS)], ec="white", lw=1.5)
            )
            ax.text(x + width / 2, y, label, ha="center", va="center", family="monospace", size=9)
            x += width
    longest = max(sum(width for _, width, _ in row) for _, row in rows)
    ax.set(xlim=(0, longest), ylim=(len(rows) - 0.5, -0.5), xticks=[], title=title)
    ax.set_yticks(range(len(rows)), [name for name, _ in rows])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def bars(
    ax: Axes, values: dict[str, float], title: str = "", style: str = "{:.3g}", colour: object = BLUE
) -> None:
    """Horizontal bars, from the top down, each with its value."""
    ax.bar_label(ax.barh(list(values), list(values.values()), color=colour), fmt=style, padding=3)
    ax.set(title=title, xticks=[], ylim=(len(values) - 0.4, -0.6))
    ax.margins(x=0.18)
    ax.tick_params(which="both", length=0)
    ax.spines["bottom"].set_visible(False)


def grid(
    ax: Axes,
    values: np.ndarray,
    columns: Sequence[str],
    rows: Sequence[str],
    title: str = "",
    **options: object,
) -> None:
    """A matrix as shades, with its rows and columns named."""
    ax.imshow(values, **options)
    ax.set_xticks(range(len(columns)), columns, rotation=90, size=9)
    ax.set_yticks(range(len(rows)), rows, size=9)
    ax.set_title(title)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def log_axes(ax: Axes, which: str) -> None:
    """Make "x", "y" or "xy" logarithmic, with plain numbers at 1, 2 and 5 times each power of ten."""
    for name in which:
        ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:g}")
    ax.minorticks_off()


def layer_diagram() -> None:
    """One transformer layer: the residual stream, and the two branches that add to it."""
    ax = panels(height=3.3)
    ax.set(xlim=(-0.9, 20.6), ylim=(-1.1, 5.3))
    ax.axis("off")

    def box(x: float, y: float, label: str, tint: int) -> None:
        ax.text(
            x, y, label, ha="center", va="center", size=9, bbox={"fc": TINTS[tint], "ec": "none", "pad": 5}
        )

    def arrow(*points: tuple[float, float], width: float = 1) -> None:
        ax.plot(*zip(*points[:-1], strict=True), color=GREY, lw=width)
        style = {"arrowstyle": "-|>", "color": GREY, "lw": width, "shrinkA": 0, "shrinkB": 0}
        ax.annotate("", points[-1], points[-2], arrowprops=style, zorder=1)

    arrow((-0.8, 0), (20.5, 0), width=3)
    ax.text(-0.8, -0.8, "the residual stream [T, D], from the embeddings")
    ax.text(20.5, -0.8, "to the next layer", ha="right")
    branches = [
        (0, "Attention: tokens meet", {"q": 4, "k": 2.9, "v": 1.8}, "softmax\n(q·k / √Dh)\n@ v", "output"),
        (11.3, "Feed-forward: each token alone", {"gate": 3.6, "up": 2.2}, "SiLU(gate)\n× up", "down"),
    ]
    for left, title, inputs, combined, output in branches:
        middle = left + (6.2 if "q" in inputs else 4.9)
        right = middle + 2.8
        ax.text(left - 0.8, 4.9, title, size=11)
        arrow((left, 0), (left, 2.5))
        box(left, 2.9, "RMSNorm", 5)
        for name, y in inputs.items():
            arrow((left, 2.9), (left + 1.3, 2.9), (left + 1.3, y), (middle - 1.1, y))
            box(left + 2.2, y, name, 0)
            if name in ("q", "k"):
                box(left + 3.7, y, "RoPE", 1)
        ax.add_patch(Rectangle((middle - 1.1, 1.4), 2.2, 3, fc=TINTS[1]))
        ax.text(middle, 2.9, combined, ha="center", va="center", size=9)
        arrow((middle + 1.1, 2.9), (right, 2.9), (right, 0.35))
        box(right, 2.9, output, 0)
        ax.text(
            right, 0, "+", ha="center", va="center", bbox={"boxstyle": "circle", "fc": "white", "ec": GREY}
        )
    ax.set_title("One of 30 layers. Blue boxes are matrices of weights")
