"""Against a server that the test starts on this machine."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
from image_sets import patch_path, write_camelyon17, write_csv, write_fmow, write_folder
from PIL import Image

import mbdg_repro
from mbdg_repro import InputError, RunError
from mbdg_repro.experiments.datasets import catalog
from mbdg_repro.experiments.datasets.download import download, sources, transfer

VLCS = list(catalog.OFFICIAL_COUNTS["vlcs"])


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """As the Hub describes a file."""
        content = next(v for k, v in self.server.files.items() if k in self.path)
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", self.path.split("/resolve/")[1][:40])
        self.end_headers()

    def do_GET(self):
        server = self.server
        content = next((v for k, v in server.files.items() if k in self.path), None)
        server.ranges.append(self.headers["Range"])
        server.tokens.append(self.headers["Authorization"])
        if server.busy and self.path.endswith((".parquet", "vlcs")):
            server.busy -= 1
            self.send_response(429)
            for wait in server.retry_after:
                self.send_header("Retry-After", wait)
            return self.end_headers()
        if server.drops:
            server.drops -= 1
            return self.connection.close()
        if content is None:
            return self.send_error(404)
        start = int(self.headers["Range"][6:-1]) if self.headers["Range"] and server.resumes else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(content) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if server.has_tags:
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.end_headers()
        self.wfile.write(content[start : 1000 if server.fault else None])
        if server.fault == "stall":
            server.finished.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.fault, server.resumes = {}, [], None, True
        server.finished, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        server.tokens, server.busy, server.drops = [], 0, 0
        server.retry_after, server.has_tags = [], True
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(sources, "VLCS_ARCHIVE", f"{server.url}/vlcs")
        monkeypatch.setattr(sources, "MNIST_MIRROR", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def vlcs(tmp_path, monkeypatch):
    """An archive with the official layout, and with counts that pass for the official ones."""
    monkeypatch.setitem(catalog.OFFICIAL_COUNTS, "vlcs", dict.fromkeys(VLCS, 10))
    write_folder(tmp_path / "source" / "VLCS", VLCS)
    shutil.make_archive(tmp_path / "vlcs", "gztar", tmp_path / "source")
    return tmp_path / "vlcs.tar.gz"


def serve_parquet(server, shards):
    listing = []
    for name, rows in shards.items():
        server.files[name] = content = pd.DataFrame(rows).to_parquet()
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
        listing.append({"path": f"data/{name}", "lfs": lfs})
    entries = [
        {"type": "file", "oid": "0", "size": 1} | e for e in [{"path": "README.md"}, *listing]
    ]
    server.files["/api/"] = json.dumps(entries).encode()


def test_a_download_becomes_the_dataset_and_is_not_repeated(server, vlcs, data_folder, cli):
    server.files["vlcs"] = vlcs.read_bytes()
    for _ in range(2):
        assert cli("download", "vlcs")[:2] == (0, f"{data_folder / 'VLCS'}\n")
    assert server.ranges == [None]
    data = mbdg_repro.load("vlcs")
    assert data.name == "vlcs"
    assert data.fingerprint == mbdg_repro.load(vlcs.parent / "source").fingerprint


def test_a_busy_host_is_asked_again(server, vlcs, data_folder, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    server.files["vlcs"] = vlcs.read_bytes()
    server.busy = transfer.RETRIES + 3
    with pytest.raises(RunError, match=r"answered 429.*again resumes"):
        download("vlcs")
    assert waits[:3] == [1, 2, 4]
    assert download("vlcs").is_dir() and not server.busy


def test_a_short_wait_is_announced_and_a_long_one_stops(server, vlcs, data_folder, caplog):
    server.files["vlcs"], server.busy, server.retry_after = vlcs.read_bytes(), 2, [86400]
    with pytest.raises(RunError, match="429"):
        download("vlcs")
    server.retry_after = [0]
    assert download("vlcs").is_dir() and "Waiting" in caplog.text


def test_a_dropped_connection_is_made_again(server, vlcs, data_folder):
    server.files["vlcs"], server.drops = vlcs.read_bytes(), 2
    assert download("vlcs").is_dir() and len(server.ranges) == 3


@pytest.mark.parametrize("has_tags", [True, False])
def test_a_file_that_changed_is_never_joined_to_its_earlier_part(server, tmp_path, has_tags):
    """This server ignores If-Range."""
    remote = transfer.Remote(f"{server.url}/vlcs", "archive")
    server.files["vlcs"], server.fault, server.has_tags = b"a" * 2000, "cut", has_tags
    with pytest.raises(RunError):
        transfer.fetch(remote, tmp_path)
    server.files["vlcs"], server.fault = b"b" * 2000, None
    assert transfer.fetch(remote, tmp_path).read_bytes() == b"b" * 2000


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize(("fault", "cause"), [("cut", "was cut off"), ("stall", "stalled")])
def test_a_broken_transfer_names_its_cause_and_resumes(
    server, vlcs, data_folder, monkeypatch, fault, cause, resumes
):
    server.files["vlcs"], server.fault, server.resumes = vlcs.read_bytes(), fault, resumes
    with monkeypatch.context() as patch, pytest.raises(RunError, match=cause):
        patch.setattr(transfer, "STALL_SECONDS", 1.0)
        download("vlcs")
    assert not (data_folder / "VLCS").exists()
    server.fault = None
    download("vlcs")
    assert server.ranges[0] is None and set(server.ranges[1:]) == {"bytes=1000-"}
    assert mbdg_repro.load("vlcs").name == "vlcs"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda whole: None, "answered 404"),
        (
            lambda whole: b"<!DOCTYPE html><title>Quota exceeded</title>",
            "HTML page.*Quota exceeded",
        ),
        (lambda whole: whole[:-2000], "cut off"),
        (lambda whole: whole[:-4], "cut off"),
    ],
)
def test_a_wrong_answer_installs_nothing_and_is_forgotten(
    server, vlcs, data_folder, content, cause
):
    server.files["vlcs"] = content(vlcs.read_bytes())
    with pytest.raises((InputError, RunError), match=cause):
        download("vlcs")
    assert not (data_folder / "VLCS").exists()
    server.files["vlcs"] = vlcs.read_bytes()
    assert download("vlcs").is_dir()


def test_a_part_is_refused_from_the_usual_source_and_labelled_from_an_archive(
    server, vlcs, data_folder, monkeypatch
):
    monkeypatch.setitem(catalog.OFFICIAL_COUNTS, "vlcs", dict.fromkeys(VLCS, 11))
    server.files["vlcs"] = vlcs.read_bytes()
    with pytest.raises(InputError, match="lacks part"):
        download("vlcs")
    download("vlcs", archive=vlcs)
    assert mbdg_repro.load("vlcs").name == "vlcs-partial"
    assert vlcs.is_file()


def test_pacs_from_the_hubs_parquet_is_checked_and_converted(
    server, data_folder, tmp_path, monkeypatch
):
    domains, classes = list(catalog.OFFICIAL_COUNTS["pacs"]), sources.PACS_CLASSES
    monkeypatch.setitem(catalog.OFFICIAL_COUNTS, "pacs", dict.fromkeys(domains, 7))
    source = write_folder(tmp_path / "source", domains, classes, count=1)
    rows = [
        {"image": {"bytes": path.read_bytes()}, "domain": domain, "label": classes.index(name)}
        for path in source.rglob("*.png")
        for domain, name in [path.parts[-3:-1]]
    ]
    serve_parquet(server, {"train-0.parquet": rows})
    server.files["train-0.parquet"] += b"!"
    with pytest.raises(RunError, match="wrong checksum"):
        download("pacs")
    serve_parquet(server, {"train-0.parquet": rows})
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    server.tokens, server.busy = [], 1
    download("pacs")
    assert not server.busy and set(server.tokens) == {"Bearer hf_made_up"}
    assert mbdg_repro.load("pacs").fingerprint == mbdg_repro.load(source).fingerprint


@pytest.mark.parametrize("answer", [None, b"<html>Sign in</html>", b"[]"])
def test_a_hub_that_lists_no_files_is_named(server, data_folder, answer):
    server.files["/api/"] = answer
    with pytest.raises(RunError, match=r"flwrlabs/pacs.*--archive"):
        download("pacs")


def test_camelyon17s_shards_give_wilds_splits(data_folder, tmp_path):
    source = write_camelyon17(data_folder)
    expected = mbdg_repro.load("camelyon17-wilds").fingerprint
    table = pd.read_csv(source / "metadata.csv").rename(columns={"tumor": "label"})
    places = table[["patient", "node", "x_coord", "y_coord"]].to_numpy()
    table["image"] = [{"bytes": (source / patch_path(*place)).read_bytes()} for place in places]
    shard = table["center"].map({1: "validation", 2: "test"})
    shard = shard.fillna(table["split"].map({0: "train", 1: "validation"}))
    for name, rows in table.drop(columns="split").groupby(shard):
        rows.to_parquet(tmp_path / f"data-{name}-0.parquet")
    shutil.rmtree(source)
    source.mkdir()
    sources.SOURCES["camelyon17"].convert(sorted(tmp_path.glob("*.parquet")), source)
    assert mbdg_repro.load("camelyon17-wilds").fingerprint == expected


def test_mnist_has_torchvisions_checksums(server, real_data, monkeypatch, tmp_path):
    server.files = {path.name: path.read_bytes() for path in real_data("MNIST/raw").iterdir()}
    monkeypatch.setenv("MBDG_DATA", str(tmp_path / "data"))
    download("mnist")
    assert len(mbdg_repro.load("colored-mnist").digits.labels) == 70_000


def test_fmow_comes_from_an_archive_with_all_its_images(data_folder, tmp_path):
    with pytest.raises(InputError, match="--archive"):
        download("fmow-wilds")
    source = write_fmow(tmp_path / "source")
    shutil.make_archive(tmp_path / "whole", "zip", source)
    (source / "images/rgb_img_9.png").unlink()
    shutil.make_archive(tmp_path / "lacking", "zip", source)
    with pytest.raises(InputError, match="missing, such as images/rgb_img_9"):
        download("fmow-wilds", archive=tmp_path / "lacking.zip")
    assert download("fmow-wilds", archive=tmp_path / "whole.zip") == data_folder / "fmow_v1.1"


@pytest.mark.parametrize("kind", ["zip", "tar", "link"])
def test_a_member_outside_its_folder_is_refused(data_folder, tmp_path, kind):
    path, name = tmp_path / "archive", "../../../escaped"
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(name, "")
    else:
        member = tarfile.TarInfo(name if kind == "tar" else "link")
        member.type, member.linkname = (tarfile.REGTYPE if kind == "tar" else tarfile.SYMTYPE), name
        with tarfile.open(path, "w") as archive:
            archive.addfile(member, io.BytesIO())
    with pytest.raises(InputError, match="It is refused"):
        download("vlcs", archive=path)
    assert not list(tmp_path.rglob("escaped"))


def test_blood_cells_are_cut_from_their_sources(server, data_folder, tmp_path, monkeypatch):
    source = Image.new("RGB", (300, 200), "blue")
    source.paste("red", (150, 40, 250, 140))
    source.save(buffer := io.BytesIO(), "bmp")
    server.files["/lab/cells/abc/Set%201/7.bmp"] = buffer.getvalue()
    checksum = hashlib.sha256(buffer.getvalue()).hexdigest()
    boxes = {"tecom/red/1.jpg": (150, 40, 100), "tecom/blue/2.jpg": (0, 0, 120)}
    header = list(sources.listed_crops()[0])
    monkeypatch.setattr(sources, "HOST", server.url)
    monkeypatch.setattr(sources, "LIST", tmp_path / "list.csv")

    def listed(checksum):
        where = ("lab/cells", "abc", "Set 1/7.bmp", checksum)
        write_csv(tmp_path / "list.csv", header, [(n, *where, *box) for n, box in boxes.items()])

    listed("0" * 64)
    with pytest.raises(RunError, match="wrong checksum"):
        download("blood-cells")
    assert not (data_folder / "blood-cells").exists()
    listed(checksum)
    folder = download("blood-cells")
    for name, colour in zip(boxes, [(255, 0, 0), (0, 0, 255)], strict=True):
        pixels = np.asarray(Image.open(folder / name), int)
        assert pixels.shape == (112, 112, 3) and abs(pixels - colour).max() <= 2
    assert mbdg_repro.load("blood-cells").classes == ("blue", "red")


def test_the_list_of_blood_cells_names_every_image(real_data):
    folder = real_data("blood-cells")
    present = {file.relative_to(folder).as_posix() for file in folder.glob("*/*/*.jpg")}
    assert {crop["image"] for crop in sources.listed_crops()} == present
