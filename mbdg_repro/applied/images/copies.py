"""Finding the images that are one picture, saved again or at another size.

Two images are near copies if their thumbnails differ about as little as saving or resizing makes
them: little everywhere, little beside their contrast, and much less than from the images that are
next most alike. That last test keeps apart the different pictures of one fixed scene.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import dctn
from scipy.ndimage import correlate1d
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

SIDE = 16
"""Of a thumbnail."""
MOST_DIFFERENCE, MOST_AT_ONE_PLACE, MOST_IN_COLOUR = 3.0, 12.0, 4.0
"""In shades of 255. The first and the last are root mean squares."""
SHARE_OF_CONTRAST, SHARE_OF_CROWD = 0.2, 0.5
NEIGHBOURS = 32
"""The crowd is as far away as the last of these."""
CHUNK = 1024
LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)

Array = NDArray[Any]


def copy_keys(numbers: Array, thumbnails: Array) -> Array:
    """For each image, the least number among its copies. Identical images have one number.

    Args:
        numbers: (N,), from the digests of the pixels.
        thumbnails: (N, 3, SIDE, SIDE) bytes.
    """
    distinct, first, places = np.unique(numbers, return_index=True, return_inverse=True)
    rows, columns = _near_pairs(thumbnails[first])
    graph = coo_array((np.ones(len(rows)), (rows, columns)), shape=(len(distinct),) * 2)
    _, components = connected_components(graph, directed=False)
    _, least = np.unique(components, return_index=True)
    return distinct[least][components][places]


def _near_pairs(thumbnails: Array) -> tuple[Array, Array]:
    chunks = [thumbnails[start : start + CHUNK] for start in range(0, len(thumbnails), CHUNK)]
    shades, colours, outlines = map(np.concatenate, zip(*map(_describe, chunks), strict=True))
    tree = KDTree(outlines)
    reach = np.minimum(MOST_DIFFERENCE, SHARE_OF_CONTRAST * shades.std(axis=1))
    pairs = []
    # In the tree's order, one search finds in the processor's cache what the last one read.
    for start in range(0, len(shades), CHUNK):
        chunk = tree.indices[start : start + CHUNK]
        bound = MOST_DIFFERENCE / SHARE_OF_CROWD
        _, nearest = tree.query(outlines[chunk], NEIGHBOURS + 1, distance_upper_bound=bound)
        rows, ranks = np.nonzero(nearest < len(shades))
        first = chunk[rows]
        second = nearest[rows, ranks]
        errors = _beyond_sharpness(shades[first], shades[second])
        distances = np.full(nearest.shape, np.inf)
        distances[rows, ranks] = _root_mean_square(errors)
        limit = np.minimum(reach[chunk], SHARE_OF_CROWD * distances.max(axis=1))
        near = distances[rows, ranks] < limit[rows]
        first = first[near]
        second = second[near]
        near = np.abs(errors[near]).max(axis=1) < MOST_AT_ONE_PLACE
        near &= _root_mean_square(colours[first] - colours[second]) < MOST_IN_COLOUR
        pairs.append(np.stack([first[near], second[near]]))
    first, second = np.concatenate(pairs, axis=1)
    return first, second


def _describe(thumbnails: Array) -> tuple[Array, Array, Array]:
    """Each image's shades, its colours on a 2 × 2 grid, and its nine lowest frequencies.

    Two images are at least as far apart in their shades as in those frequencies.
    """
    images = thumbnails.astype(np.float32)
    count = len(thumbnails)
    shades = np.einsum("c,nchw->nhw", LUMA, images)
    colours = (images - shades[:, None]).reshape(count, 3, 2, SIDE // 2, 2, SIDE // 2).mean((3, 5))
    outlines = dctn(shades, axes=(1, 2), norm="ortho")[:, :3, :3] / SIDE
    return shades.reshape(count, -1), colours.reshape(count, -1), outlines.reshape(count, -1)


def _beyond_sharpness(first: Array, second: Array) -> Array:
    """The differences that remain once one is as sharp as the other. Each filter blurs its way."""
    errors = first - second
    both = (first + second).reshape(-1, SIDE, SIDE)
    down, across = (correlate1d(both, [1, -2, 1], axis) for axis in (1, 2))
    edges = (down + across).reshape(errors.shape)
    overlap = np.einsum("ij,ij->i", errors, edges) / (np.einsum("ij,ij->i", edges, edges) + 1)
    return errors - overlap[:, None] * edges


def _root_mean_square(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
