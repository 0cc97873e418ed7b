"""A classifier as one file that runs without this package, and opening such a file again.

Its metadata has `preprocessing`, `classes`, `channels`, `pixels`, `white`, `run`, `step`, `crop`,
`threshold` and a checksum. An older PyTorch may not read the archive, but a run can always be
exported again.

torch writes that device into the graph wherever a network makes a tensor or converts one, as
transformers' models do. The program then fails once its weights are moved.
"""

import hashlib
import io
import json
import logging
import os
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from shutil import copyfileobj
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from mbdg_repro.core.errors import InputError
from mbdg_repro.core.tensors import CPU
from mbdg_repro.experiments.devices import in_precision
from mbdg_repro.experiments.runs.predictor import OfImages, Predictor, Preprocessing, Threshold
from mbdg_repro.experiments.runs.run import Run
from mbdg_repro.experiments.store.formats import FORMAT, require_known_format
from mbdg_repro.experiments.system import write_atomically, writing_atomically

ABOUT = "about.json"
ONNX = ".onnx"
OPSET = 18
"""The oldest that torch's exporter writes, so that older runtimes read the file."""
MOST_ONNX_BYTES = 2**31 - 2**27
"""Of the weights inside one file. Protocol buffers end at 2 GiB, and the graph needs room too."""
CHECKSUM, WEIGHTS_CHECKSUM = "sha256", "weights_sha256"
About = dict[str, Any]
aten = torch.ops.aten
CONVERSIONS = (aten.to.device, aten.to.dtype_layout, aten._to_copy.default)


class WithProbabilities(nn.Module):
    def __init__(self, classifier: nn.Module, probabilities: OfImages) -> None:
        super().__init__()
        self.classifier = classifier
        self.probabilities = probabilities

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(images)
        return logits, self.probabilities(logits)


def export(run: Run, selection: str | None, path: Path) -> None:
    """Write the classifier as ONNX if `path` ends in .onnx, or else for `torch.export.load`."""
    predictor = run.predictor("cpu", selection)
    how = predictor.preprocessing
    module = predictor.network
    assert isinstance(module, nn.Module)
    about = {
        "format": FORMAT,
        "run": predictor.name,
        "step": run.step(selection),
        "classes": predictor.classes,
        "channels": how.channels,
        "pixels": how.pixels,
        "white": how.white,
        "context_size": predictor.context_size,
        "crop": run.record.spec.crop,
        "threshold": predictor.threshold and asdict(predictor.threshold),
        "preprocessing": how.recipe,
    }
    as_onnx = path.suffix.lower() == ONNX
    if as_onnx:
        _require_onnx("onnxscript")
        module = WithProbabilities(module, predictor.probabilities).eval()
    example = torch.rand(2, how.channels, how.pixels, how.pixels)
    any_batch = {0: torch.export.Dim.DYNAMIC}
    with in_precision("float32"):
        program = torch.export.export(module, (example,), dynamic_shapes=(any_batch,))
        # Stack traces would put this machine's paths in a file that is meant to be passed on.
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        (_write_onnx if as_onnx else _write_archive)(program, about, path)


def _write_archive(program: torch.export.ExportedProgram, about: About, path: Path) -> None:
    follow_the_input(program)
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={ABOUT: json.dumps(about)})
    write_atomically(path, buffer.getbuffer())


def _write_onnx(program: torch.export.ExportedProgram, about: About, path: Path) -> None:
    """Weights that do not fit in the file go into FILE.data beside it."""
    import onnx

    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["logits", "probabilities"]}
    with _quietly():
        converted = torch.onnx.export(
            program, dynamo=True, opset_version=OPSET, verbose=False, **names
        )
    assert converted is not None
    if sum(tensor.nbytes for tensor in program.state_dict.values()) <= MOST_ONNX_BYTES:
        model = converted.model_proto
    else:
        with tempfile.TemporaryDirectory() as scratch:
            converted.save(Path(scratch, path.name), external_data=True)
            model = onnx.load(Path(scratch, path.name), load_external_data=False)
            weights = _weights_beside(path)
            with (
                Path(scratch, weights.name).open("rb") as source,
                writing_atomically(weights) as to,
            ):
                copyfileobj(source, to)
        about = about | {WEIGHTS_CHECKSUM: _digest_of(weights), "weights_file": weights.name}
    graph = model.graph
    # These notes of torch's are all that needs a later version of the format than the operators do.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    for name, value in about.items():
        model.metadata_props.add(key=name, value=json.dumps(value))
    # ONNX has no checksum. Ours is that of the file with zeros in its place.
    blank = "0" * 64
    model.metadata_props.add(key=CHECKSUM, value=json.dumps(blank))
    content = model.SerializeToString()
    before, _, after = content.rpartition(blank.encode())
    write_atomically(path, before + hashlib.sha256(content).hexdigest().encode() + after)


def _weights_beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _digest_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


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


def open_exported(path: Path) -> tuple[Predictor, str]:
    """An exported classifier, on the CPU, and the name of the run that it came from."""
    as_onnx = path.suffix.lower() == ONNX
    if as_onnx:
        _require_onnx("onnxruntime")
    try:
        network, about = (_open_onnx if as_onnx else _open_archive)(path)
        version = about["format"]
    except Exception as error:  # Both runtimes report a wrong file in many ways.
        raise InputError(
            f"{path} is not a classifier that `export` wrote, or it is damaged or was changed "
            "since. Export it again. In Python, audit takes any function from images to logits."
        ) from error
    require_known_format(version, path)
    how = Preprocessing(about["pixels"], about["channels"], about.get("white"))
    context_size = about.get("context_size")
    threshold = Threshold(**about["threshold"]) if about.get("threshold") else None
    classes = tuple(about["classes"])
    predictor = Predictor(path.name, network, classes, how, CPU, context_size, threshold)
    return predictor, about.get("run", "")


def _open_archive(path: Path) -> tuple[OfImages, About]:
    with zipfile.ZipFile(path) as archive:  # torch ignores the archive's checksums.
        if archive.testzip() is not None:
            raise ValueError("a checksum differs")
    extra = {ABOUT: ""}
    with (
        patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
        path.open("rb") as file,
        _quietly(),
    ):
        return torch.export.load(file, extra_files=extra).module(), json.loads(extra[ABOUT])


def _open_onnx(path: Path) -> tuple[OfImages, About]:
    from onnxruntime import InferenceSession

    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    texts = session.get_modelmeta().custom_metadata_map
    about = {name: json.loads(text) for name, text in texts.items()}
    if CHECKSUM in about:
        before, _, after = path.read_bytes().rpartition(about[CHECKSUM].encode())
        if hashlib.sha256(before + b"0" * 64 + after).hexdigest() != about[CHECKSUM]:
            raise ValueError("its checksum differs")
    if WEIGHTS_CHECKSUM in about:
        weights = path.with_name(about["weights_file"])
        if _digest_of(weights) != about[WEIGHTS_CHECKSUM]:
            raise ValueError("the checksum of its weights differs")

    def logits(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])

    return logits, about


def follow_the_input(program: ExportedProgram) -> None:
    """Every tensor that the graph makes or holds goes to the device of the images."""
    graph = program.graph
    signature = program.graph_signature
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    graph.eliminate_dead_code()

    inputs = graph.find_nodes(op="placeholder")
    (images,) = (node for node in inputs if node.name in signature.user_inputs)
    for node in list(graph.nodes):
        if node.name in signature.inputs_to_lifted_tensor_constants:
            _move(node, node, images, after=inputs[-1])
        elif any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values())):
            source = node.all_input_nodes[0] if node.target in CONVERSIONS else node
            _move(node, source, images, after=node)
    graph.eliminate_dead_code()
    program.graph_module.recompile()


def _move(node: Node, source: Node, images: Node, after: Node) -> None:
    """What read `node` now reads `source`, in the type of `node` and beside the images."""
    graph = node.graph
    value = node.meta["val"]
    with graph.inserting_after(after):
        example = graph.call_function(aten.new_empty.default, (images, [0]), {"dtype": value.dtype})
    with graph.inserting_after(example):
        moved = graph.call_function(aten.to.other, (source, example))
    example.meta["val"] = value.new_empty(0)
    moved.meta["val"] = value
    node.replace_all_uses_with(moved, lambda user: user is not moved)
