"""One look for every figure, and one colour for each algorithm."""

import seaborn as sns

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
}
"""The other baselines share one colour, and are only drawn where a label stands beside each."""
REFERENCE = {"color": "0.15", "linestyle": ":", "linewidth": 1.2}
"""The style of a line that marks a margin, a ceiling or an exact answer."""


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
