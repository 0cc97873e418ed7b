"""A classifier as one file that runs without this package, and opening such a file again."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from mbdg_repro.algorithms import Algorithm
from mbdg_repro.data.decoding import White
from mbdg_repro.errors import InputError
from mbdg_repro.runs.record import FORMAT, require_known_format
from mbdg_repro.system import write_atomically

ABOUT = "about.json"
ONNX = ".onnx"
PREPROCESSING = (
    "Turn the image upright by its EXIF tag, convert it to RGB, resize it to {0} x {0} with "
    "Pillow's bilinear filter, and divide by 255. Give float32 of shape (images, {1}, {0}, {0}). "
    "The model normalises its own input."
)


class WithProbabilities(nn.Module):
    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(images)
        return logits, logits.softmax(dim=1)


def export(model: Algorithm, step: int, white: White, path: Path) -> None:
    """As ONNX if `path` ends in .onnx, and otherwise for `torch.export.load`."""
    channels, pixels = model.task.channels, model.spec.pixels
    about = {
        "format": FORMAT,
        "run": model.spec.key,
        "step": step,
        "classes": model.task.classes,
        "channels": channels,
        "pixels": pixels,
        "white": white,
        "preprocessing": PREPROCESSING.format(pixels, channels),
    }
    if as_onnx := path.suffix.lower() == ONNX:
        _require_onnx("onnxscript")
    module = WithProbabilities(model.deployed).eval() if as_onnx else model.deployed
    example, any_batch = torch.rand(2, channels, pixels, pixels), {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, (example,), dynamic_shapes=(any_batch,))
    # Stack traces would put this machine's paths in a file that is meant to be passed on.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    write_atomically(path, (_as_onnx if as_onnx else _as_archive)(program, about))


def _as_archive(program: torch.export.ExportedProgram, about: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={ABOUT: json.dumps(about)})
    return buffer.getvalue()


def _as_onnx(program: torch.export.ExportedProgram, about: dict[str, Any]) -> bytes:
    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["logits", "probabilities"]}
    with _quietly():
        converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    assert converted is not None
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]
    for name, value in about.items():
        model.metadata_props.add(key=name, value=json.dumps(value))
    return model.SerializeToString()


@contextmanager
def _quietly() -> Iterator[None]:
    """The converter tells of torch's own internals, which a user can do nothing about."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _require_onnx(module: str) -> None:
    if find_spec(module) is None:
        raise InputError(f"ONNX needs {module}. Install the extra: pip install 'mbdg-repro[onnx]'.")


def open_exported(path: Path) -> tuple[Callable[[Tensor], Tensor], dict[str, Any]]:
    """Its function from images to logits, on the CPU, and what it says about itself."""
    if as_onnx := path.suffix.lower() == ONNX:
        _require_onnx("onnxruntime")
    try:
        function, about = (_open_onnx if as_onnx else _open_archive)(path)
        version = about["format"]
    except Exception as error:  # Both runtimes report a wrong file in many ways.
        raise InputError(
            f"{path} is not a classifier that `export` wrote, or it is damaged. In Python, audit "
            "takes any function from images to logits."
        ) from error
    require_known_format(version, path)
    return function, about


def _open_archive(path: Path) -> tuple[Callable[[Tensor], Tensor], dict[str, Any]]:
    extra = {ABOUT: ""}
    with (
        patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
        path.open("rb") as file,
        _quietly(),
    ):
        return torch.export.load(file, extra_files=extra).module(), json.loads(extra[ABOUT])


def _open_onnx(path: Path) -> tuple[Callable[[Tensor], Tensor], dict[str, Any]]:
    from onnxruntime import InferenceSession

    session = InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])

    def logits(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])

    texts = session.get_modelmeta().custom_metadata_map
    return logits, {name: json.loads(text) for name, text in texts.items()}
