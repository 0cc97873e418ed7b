"""Tables and text for LaTeX."""

from collections.abc import Sequence

GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega"
)
ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{
        letter: f"$\\{name}$"
        for letter, name in zip("αβγδεζηθικλμνξπρστυφχψω", GREEK.split(), strict=True)
    },
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # The \\ that ends a row would take these two from the start of the next.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "°": r"$^\circ$",
    "−": "$-$",
    "×": r"$\times$",
    "–": "--",
}


def escape(text: str) -> str:
    return "".join(ESCAPES.get(character, character) for character in " ".join(text.split()))


def table(rows: Sequence[Sequence[str]], alignment: str, caption: str, notes: Sequence[str]) -> str:
    """The first row is the header. `alignment` has an l or an r for each column."""
    header, *body = (" & ".join(map(escape, row)) + r" \\" for row in rows)
    return "\n".join(
        [
            r"\begin{table} % Needs booktabs. With graphicx, a wide table shrinks to fit.",
            r"\centering",
            rf"\caption{{{escape(caption)}}}",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            *(rf"\par{{\footnotesize {escape(note)}}}" for note in notes),
            r"\end{table}",
            "",
        ]
    )
