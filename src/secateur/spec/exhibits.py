"""The released name of `secateur.spec.previews`."""

from secateur.spec.previews import *  # noqa: F403
from secateur.spec.previews import Previews as Exhibits  # noqa: F401
