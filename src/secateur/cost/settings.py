"""What the operator of a machine decides about measuring, through `SECATEUR_*` variables."""

from pathlib import Path

from pydantic import Field

from secateur.spec.environment import Environment


class Settings(Environment):
    timing_seconds: float = Field(default=4, ge=0, le=3600)
    """How long a comparison may go on while its ratio is unsure. 0 leaves results untimed."""
    energy_seconds: float = Field(default=1, gt=0, le=60)
    """The window over which an energy counter is read."""
    powercap_dir: Path = Path("/sys/class/powercap")
    """Where RAPL's counters are, which a container has to mount elsewhere."""


read_settings = Settings.read
