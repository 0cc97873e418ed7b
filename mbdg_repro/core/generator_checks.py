"""The figures of a learned G's three checks, and what they mean. Reading them needs no torch."""

from .settings import Settings

LEAST_CONTENT = 0.75
LEAST_VARIETY = 1 / 3
MOST_COLOUR = 0.8
"""Of a probe's lead over guessing on real images: the share that may be left after G."""
LEAST_READABLE = 0.7
"""A probe that does worse on real images shows nothing about G."""


class GeneratorChecks(Settings):
    """transformations/quality.py measures them."""

    content: float
    """The share of outputs that are not blank, and are nearer to their source than to another
    image. An output that ignores its source has a half."""
    variety: float
    """How much style codes change one image's colour, as a share of how real images differ in
    it. For images of one colour, brightness and contrast take its place."""
    colour_before: float | None = None
    """The balanced accuracy of a probe that reads an image's colour. Guessing gives a half."""
    colour_after: float | None = None
    """The same for reading the source's colour from G's output."""

    @property
    def failures(self) -> list[str]:
        """For each failed check, a clause that goes after "G"."""
        failures = []
        if self.content < LEAST_CONTENT:
            failures.append(
                f"does not keep the content ({1 - self.content:.0%} of its images are blank, or "
                "no nearer to their source than to another image)"
            )
        if self.variety < LEAST_VARIETY:
            failures.append(
                "does not vary (every style code gives about the same look, with "
                f"{self.variety:.0%} of the real images' spread)"
            )
        if self._keeps_colour():
            failures.append(
                f"keeps the source's colour (a probe reads it from {self.colour_after:.0%} of its "
                f"images, and from {self.colour_before:.0%} of the real ones)"
            )
        return failures

    def describe_failures(self) -> str | None:
        if not self.failures:
            return None
        return f"G failed its checks: it {', and it '.join(self.failures)}."

    def _keeps_colour(self) -> bool:
        before = self.colour_before
        after = self.colour_after
        if before is None or after is None or before < LEAST_READABLE:
            return False
        return after - 0.5 > MOST_COLOUR * (before - 0.5)
