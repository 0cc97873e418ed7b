"""ColoredMNIST with nothing but the colour, where every answer has a closed form."""

import math
from dataclasses import dataclass

from scipy.optimize import brentq


@dataclass(frozen=True)
class TwoColours:
    """The label equals the colour with probability `agreement`, and G swaps the colours.

    The predictor answers ½ + t on one colour and ½ − t on the other. With the squared loss and
    c = 2·agreement − 1, its risk is ¼ − ct + t². Its distance |f(x) − f(G(x))| is 2t.
    """

    agreement: float = 0.85

    @property
    def cue(self) -> float:
        """c, which is also the distance of the best predictor without a constraint."""
        return 2 * self.agreement - 1

    def risk(self, lean: float) -> float:
        return 0.25 - self.cue * lean + lean**2

    def value(self, margin: float) -> float:
        """P*(γ)."""
        return self.risk(min(margin, self.cue) / 2)

    def multiplier(self, margin: float) -> float:
        return max(self.cue - margin, 0) / 2

    def respond(self, weight: float) -> tuple[float, float]:
        """The risk and distance of the predictor that minimises risk + `weight` · distance."""
        lean = max(self.cue / 2 - weight, 0)
        return self.risk(lean), 2 * lean

    def under_kl(self, margin: float) -> tuple[float, float]:
        """P*(γ) and the multiplier, for γ > 0, when the distance is KL = 4t·artanh(2t)."""

        def excess(lean: float) -> float:
            return 4 * lean * math.atanh(2 * lean) - margin

        if excess(self.cue / 2) <= 0:
            return self.risk(self.cue / 2), 0.0
        lean = brentq(excess, 0, self.cue / 2, xtol=1e-15)
        slope = 4 * math.atanh(2 * lean) + 8 * lean / (1 - 4 * lean**2)
        return self.risk(lean), (self.cue - 2 * lean) / slope
