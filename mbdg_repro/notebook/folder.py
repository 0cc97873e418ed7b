"""A notebook's folder of results: its records, and the figures and tables drawn from them."""

import io
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray

from mbdg_repro.core.errors import InputError
from mbdg_repro.experiments.store.formats import FORMAT, require_known_format
from mbdg_repro.experiments.store.record import Record
from mbdg_repro.experiments.system import write_atomically
from mbdg_repro.experiments.tables.tables import Table

Images = dict[str, NDArray[np.uint8]]
WITHIN_A_NUMBER = r"(?<=\d) (±|to) (?=[+-]?\d+(?:\.| \||\*))"
UNBROKEN = "\N{NO-BREAK SPACE}\\1\N{NO-BREAK SPACE}"


class ResultsFolder:
    """`heading` is Markdown that stands over each table, so that a linked table explains itself."""

    def __init__(self, path: Path, heading: str = "") -> None:
        self.path = path
        self.heading = heading
        self.records = path / "records"

    def write_runs(self, name: str, records: Sequence[Record]) -> None:
        lines = "".join(f"{record.model_dump_json()}\n" for record in records)
        write_atomically(self.records / f"{name}.jsonl", lines.encode())

    def read_runs(self, name: str) -> list[Record]:
        path = self._recorded(f"{name}.jsonl")
        return [Record.parse(line, path) for line in path.read_text(encoding="utf-8").splitlines()]

    def runs_if_any(self, name: str) -> list[Record]:
        return self.read_runs(name) if (self.records / f"{name}.jsonl").exists() else []

    def all_runs(self) -> list[Record]:
        files = sorted(self.records.glob("*.jsonl"))
        return [record for file in files for record in self.read_runs(file.stem)]

    def frame_if_any(self, name: str) -> pd.DataFrame:
        return self.read_frame(name) if (self.records / f"{name}.json").exists() else pd.DataFrame()

    def measured_runs(self) -> set[str]:
        """The names of the runs that it holds, or that its frames are about."""
        frames = (self.read_frame(file.stem) for file in self.records.glob("*.json"))
        named = {run for frame in frames for run in frame.get("run", [])}
        return named | {record.spec.key for record in self.all_runs()}

    def write_frame(self, name: str, frame: pd.DataFrame) -> None:
        """JSON, because CSV would read the domain "15" back as a number."""
        rows = json.loads(frame.to_json(orient="records", double_precision=6))
        text = json.dumps({"format": FORMAT, "rows": rows}).replace("}, {", "},\n{")
        write_atomically(self.records / f"{name}.json", f"{text}\n".encode())

    def read_frame(self, name: str) -> pd.DataFrame:
        path = self._recorded(f"{name}.json")
        content = json.loads(path.read_text(encoding="utf-8"))
        require_known_format(content["format"], path)
        return pd.DataFrame(content["rows"])

    def write_images(self, name: str, images: Images) -> None:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, format=np.array(FORMAT), **images)  # type: ignore[arg-type]
        write_atomically(self.records / f"{name}.npz", buffer.getbuffer())

    def images_if_any(self, name: str) -> Images:
        return self.read_images(name) if (self.records / f"{name}.npz").exists() else {}

    def read_images(self, name: str) -> Images:
        path = self._recorded(f"{name}.npz")
        with np.load(path, allow_pickle=False) as archive:
            require_known_format(int(archive["format"]), path)
            return {key: archive[key] for key in archive.files if key != "format"}

    def write_figure(self, name: str, figure: Figure, caption: str) -> None:
        # Without a date, drawing the same figure again changes no byte.
        kinds = {"png": {"Software": None, "Description": caption}, "pdf": {"CreationDate": None}}
        for suffix, metadata in kinds.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=suffix, metadata=metadata, bbox_inches="tight")
            write_atomically(self.path / f"{name}.{suffix}", buffer.getbuffer())

    def write_table(self, name: str, table: Table) -> None:
        markdown = re.sub(WITHIN_A_NUMBER, UNBROKEN, table.to_markdown())
        forms = {"csv": table.to_csv(), "md": self.heading + markdown, "tex": table.to_latex()}
        for suffix, text in forms.items():
            write_atomically(self.path / f"{name}.{suffix}", text.encode())

    def _recorded(self, file: str) -> Path:
        path = self.records / file
        if not path.is_file():
            raise InputError(f"{path} is missing. Run this notebook at the laptop profile first.")
        return path
