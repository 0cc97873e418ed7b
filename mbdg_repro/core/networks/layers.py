"""Building blocks of the image generators."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def centre(images: Tensor) -> Tensor:
    """Map [0, 1] to [−1, 1], the range of a tanh."""
    return 2 * images - 1


def uncentre(images: Tensor) -> Tensor:
    return (images + 1) / 2


def convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Reflection-padded, so that the output is exactly 1/`stride` of the input's size."""
    return nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, padding_mode="reflect")


def normalised(maps: Tensor) -> Tensor:
    """Each channel of each image at zero mean and unit variance. A constant channel is 0.

    Such a channel passes no gradient back. Otherwise each norm multiplies the gradient by 1/√ε,
    and one blank image overflows it, although the weights' true gradient is 0.
    """
    values = maps.detach().flatten(2)
    varies = values.amax(dim=2) > values.amin(dim=2)
    return F.group_norm(maps, maps.shape[1]) * varies[:, :, None, None]


class InstanceNorm(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return normalised(maps)


def instance_norm(channels: int) -> InstanceNorm:
    return InstanceNorm()


def layer_norm(channels: int) -> nn.GroupNorm:
    """Normalise each image over its channels and pixels, with a gain drawn from U(0, 1).

    The ε is added to the variance. Added to the standard deviation, as MUNIT does, it leaves the
    square root with no finite gradient on a blank image.
    """
    norm = nn.GroupNorm(1, channels)
    nn.init.uniform_(norm.weight)
    return norm


def adaptive_instance_norm(maps: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """AdaIN: give each channel of (N, C, H, W) the spread and mean in the two (N, C)."""
    return normalised(maps) * scale[:, :, None, None] + shift[:, :, None, None]


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, outputs),
    )


def upsampling(channels: int, times: int) -> list[nn.Module]:
    """Layers that double the size and halve the channels, `times` times."""
    layers: list[nn.Module] = []
    for inputs in (channels >> level for level in range(times)):
        halving = convolution(inputs, inputs // 2, 5)
        layers += [nn.Upsample(scale_factor=2), halving, layer_norm(inputs // 2), nn.ReLU()]
    return layers


class ResidualBlock(nn.Module):
    """Two instance-normalised convolutions, added to the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(channels, channels, 3),
            instance_norm(channels),
            nn.ReLU(),
            convolution(channels, channels, 3),
            instance_norm(channels),
        )

    def forward(self, maps: Tensor) -> Tensor:
        return maps + self.body(maps)


class AdaptiveResidualBlock(nn.Module):
    """A residual block whose two norms are AdaIN."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = convolution(channels, channels, 3)
        self.second = convolution(channels, channels, 3)

    def forward(self, maps: Tensor, statistics: Tensor) -> Tensor:
        """`statistics` is (N, 4·C): a scale and a shift for each norm."""
        scale_1, shift_1, scale_2, shift_2 = statistics.chunk(4, dim=1)
        hidden = adaptive_instance_norm(self.first(maps), scale_1, shift_1).relu()
        return maps + adaptive_instance_norm(self.second(hidden), scale_2, shift_2)


def initialise(network: nn.Module, deviation: float | None = None) -> None:
    """Zero biases, and normal weights: Kaiming's (fan-in), or of the given standard deviation."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            if deviation is None:
                nn.init.kaiming_normal_(layer.weight)
            else:
                nn.init.normal_(layer.weight, std=deviation)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


@torch.no_grad()
def start_at_mean_colour(output: nn.Conv2d, images: Tensor) -> None:
    """Make the layer before a tanh paint, nearly flat, the mean colour of centred `images`.

    Left at Kaiming's scale, its first updates drive the tanh into saturation on dark images, and
    the decoder never recovers their fine shape.
    """
    assert output.bias is not None
    output.weight.mul_(0.1)
    output.bias.copy_(images.mean(dim=(0, 2, 3)).clamp(-0.95, 0.95).atanh())
