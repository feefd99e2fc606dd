"""Time and memory to open tables and box files, at one size and at ten times that.

python benchmarks/reader_growth.py [--rows 20000]
"""

import argparse
import gzip
import io
import json
import multiprocessing
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import openpyxl
from PIL import Image

from secateur.data.loading import load_dataset

ROWS_PER_IMAGE = 10
Files = dict[str, bytes]


def rows(count: int) -> list[tuple[str, int]]:
    return [(f"a fine film and no mistake number {n}", n % 3) for n in range(count)]


def png() -> bytes:
    Image.new("RGB", (16, 16)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def frames(count: int) -> Files:
    """Clips whose frames share their names."""
    return dict.fromkeys(
        (f"clip{n // 5}/{n % 5}.png" for n in range(count // ROWS_PER_IMAGE)), png()
    )


def csv(count: int) -> Files:
    text = "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows(count))
    return {"a.csv.gz": gzip.compress(text.encode())}


def tags(count: int) -> Files:
    records = ({"text": f"a text {n}", "tags": [n % 997, n % 991, 997]} for n in range(count))
    return {"a.jsonl": "\n".join(map(json.dumps, records)).encode()}


def xlsx(count: int) -> Files:
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for row in [("text", "label"), *rows(count)]:
        sheet.append(row)
    book.save(stream := io.BytesIO())
    return {"a.xlsx": stream.getvalue()}


def parquet(count: int) -> Files:
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = [{"bytes": data, "path": name} for name, data in frames(count).items()]
    table = pa.table({"image": images, "label": [n % 3 for n in range(len(images))]})
    pq.write_table(table, stream := io.BytesIO())
    return {"a.parquet": stream.getvalue()}


def coco(count: int) -> Files:
    ids = range(len(images := frames(count)))
    labels = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(images)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": [1, 1, 9, 9]} for n in ids],
        "categories": [{"id": 1, "name": "car"}],
    }
    return images | {"instances.json": json.dumps(labels).encode()}


def voc(count: int) -> Files:
    box = b"<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    xml = b"<annotation><object><name>car</name>%s</object></annotation>" % box
    images = frames(count)
    return images | {name.replace("/", "/xml/").replace("png", "xml"): xml for name in images}


def yolo(count: int) -> Files:
    images = frames(count)
    return images | {name.replace("png", "txt"): b"0 0.5 0.5 0.2 0.2" for name in images}


def write(kind: Callable[[int], Files], count: int, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in kind(count).items():
            archive.writestr(name, data)


def peak_mb() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def measure(path: Path) -> str:
    before, start = peak_mb(), time.process_time()
    samples = sum(load_dataset(path).summary.splits.values())
    return f"{samples:,} | {time.process_time() - start:.2f} s | {peak_mb() - before:.0f} MB"


def in_a_fork(function: Callable[..., str | None], *arguments: object) -> str | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="in the smaller table")
    fewer = parser.parse_args().rows
    print("| Files" + " | Samples | CPU time | Memory added" * 2 + " |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for kind in (csv, tags, xlsx, parquet, coco, voc, yolo):
            figures = []
            for count in (fewer, 10 * fewer):
                in_a_fork(write, kind, count, path := Path(folder, "data.zip"))
                figures.append(in_a_fork(measure, path))
            print(f"| {kind.__name__} | {figures[0]} | {figures[1]} |", flush=True)


if __name__ == "__main__":
    main()
