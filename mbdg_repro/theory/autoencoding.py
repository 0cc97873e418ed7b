"""DDG on four images, where the best use of the margin is a knapsack with a closed form."""

from dataclasses import dataclass

import numpy as np

from mbdg_repro.theory.tabular import Floats, Population, Solution, joint_of


@dataclass(frozen=True)
class Autoencoding(Population):
    """One number f(x) in [0, 1] is both the prediction and what the decoder paints of the shape.

    The loss is |f(x) − y| and the reconstruction error is |f(x) − shape(x)|.
    """

    shapes: Floats
    """0 or 1 for each image."""

    def error(self, predictor: Floats) -> float:
        return float(self.marginal @ np.abs(predictor - self.shapes))

    @property
    def gains(self) -> Floats:
        """The risk saved for each unit of error that is spent on an image."""
        saved = (self.joint[:, 1] - self.joint[:, 0]) * (1 - 2 * self.shapes)
        return np.divide(saved, self.marginal, out=np.zeros_like(saved), where=self.marginal > 0)

    def solve(self, margin: float, epsilon: float = 0.0) -> Solution:
        """Under a mean error of at most `margin`, with f in [ε, 1 − ε]: the best gains first."""
        if margin < epsilon:
            raise ValueError(f"No predictor in the class has an error under {epsilon}.")
        errors, budget, price = np.full(len(self.shapes), epsilon), margin - epsilon, 0.0
        for image in np.argsort(-self.gains)[: (self.gains > 0).sum()]:
            wanted = self.marginal[image] * (1 - 2 * epsilon)
            errors[image] += min(wanted, budget) / self.marginal[image]
            if wanted > budget:
                price = self.gains[image]
                break
            budget -= wanted
        predictor = np.abs(self.shapes - errors)
        return Solution(self.risk(predictor), predictor, np.array([price]))

    def value_for_every_image(self, margin: float) -> float:
        """The least risk when no image at all may have an error over `margin`."""
        return self.risk(np.abs(self.shapes - min(margin, 1) * (self.gains > 0)))


def lit_shapes() -> Autoencoding:
    """Two shapes under two lights. In the middle two images, the light overrules the shape."""
    joint = joint_of([0.35, 0.15, 0.2, 0.3], [0.1, 0.9, 0.3, 0.9])
    return Autoencoding(joint, np.array([0.0, 0.0, 1.0, 1.0]))
