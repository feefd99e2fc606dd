"""What the operator of a machine decides for the engine, through `SECATEUR_*` variables."""

import os
from pathlib import Path

from pydantic import ByteSize, Field, NonNegativeInt, PositiveInt

from secateur.spec.environment import Environment

GIB = 2**30


class Settings(Environment):
    max_dataset_bytes: ByteSize = ByteSize(64 * GIB)
    """What an archive may expand to."""
    max_dataset_files: PositiveInt = 5_000_000
    max_file_bytes: ByteSize = ByteSize(4 * GIB)
    """What is read into memory in one piece, such as an array."""
    max_table_bytes: ByteSize = ByteSize(GIB)
    """One table, expanded, without any images inside it."""
    max_table_cells: PositiveInt = 20_000_000
    max_image_pixels: int = Field(default=80_000_000, gt=0, le=178_956_970)  # Pillow's own limit
    loader_workers: NonNegativeInt = min(8, os.cpu_count() or 1)
    cache_dir: Path | None = None
    """Where decoded images outlive the process. By default they do not."""
    cache_bytes: ByteSize = ByteSize(8 * GIB)
    dataset_mirror: str | None = None
    """A URL that serves SOURCE/FILE, to be used in place of the public hosts."""
    max_download_seconds: float = Field(default=3600, gt=0)
    """How long a model's download from the Hugging Face Hub may take."""
    max_download_bytes: ByteSize = ByteSize(10 * GIB)
    """What a model's files from the Hugging Face Hub may come to."""

    timing_seconds: float = Field(default=4, ge=0, le=3600)
    """How long a comparison may go on while its ratio is unsure. 0 leaves results untimed."""
    energy_seconds: float = Field(default=1, gt=0, le=60)
    """The window over which an energy counter is read."""
    powercap_dir: Path = Path("/sys/class/powercap")
    """Where RAPL's counters are, which a container has to mount elsewhere."""

    @property
    def cache_root(self) -> Path:
        """Where downloads, profiles and tuning results go."""
        user = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return self.cache_dir or user / "secateur"


read_settings = Settings.read
