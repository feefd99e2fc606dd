"""The `condense` step."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secateur.spec.base import Record, Spec, StepRecord, StepSpec
from secateur.spec.distortions import Augment, DsaAugmentation
from secateur.spec.training import Epochs

Method = Literal["expert", "dc", "dsa", "dm", "random", "kmeans"]
Start = Literal["noise", "random", "kmeans"]
Distance = Literal["layerwise", "mse", "cosine"]
Pool = Literal[
    "itself", "itself_instance_norm", "families", "batch_norm", "width", "depth", "activation",
    "norm", "pooling",
]  # fmt: skip

ArchitectureName = Annotated[str, Field(min_length=1, max_length=256)]
Side = Annotated[int, Field(ge=1, le=1024)]
Rate = Annotated[float, Field(gt=0, le=1e30)]

# The options that only some methods have.
_METHODS_OF: dict[tuple[str, ...], tuple[Method, ...]] = {
    ("start", "iterations", "lr", "real_images"): ("expert", "dc", "dsa", "dm"),
    ("augment",): ("expert", "dsa", "dm"),
    ("distance", "matching_steps", "network_steps", "network_lr"): ("dc", "dsa"),
}


class Evaluation(Spec):
    """Fresh networks that learn from the condensed images, and are scored on real ones."""

    architectures: (
        Annotated[tuple[ArchitectureName, ...], Field(min_length=1, max_length=32)] | None
    ) = None
    pool: Pool | None = None
    """A ready list, in place of `architectures`. By default `itself`: the step's architecture."""
    protocol: Literal["short", "published"] = "short"
    seeds: int = Field(default=3, ge=1, le=100)
    """Networks of each architecture, for the condensed images and as many for a random pick."""
    epochs: Epochs | None = None
    """By default the protocol's."""
    augment: Augment | None = None
    """By default the protocol's."""

    @model_validator(mode="after")
    def _one_list(self) -> Self:
        if self.architectures and self.pool:
            raise ValueError("give either `architectures` or `pool`, not both")
        return self


class Condense(StepSpec):
    """Make a tiny training set. The steps after it train on that, and are scored on real images.

    Options left out are the method's own, which for `dc`, `dsa` and `dm` are the published ones.
    """

    type: Literal["condense"] = "condense"
    images_per_class: int = Field(ge=1, le=100_000, strict=True)
    """Each class may keep as many pixels as this many whole images have."""
    method: Method = "expert"
    tiles: Literal[1, 4, 9, 16] | None = None
    """Spend each image's pixels on this many smaller ones. By default 4 for `expert`, else 1."""
    image_size: tuple[Side, Side] | None = None
    """[height, width] of a whole image. By default the dataset's, or 64 across if that is large."""
    architecture: ArchitectureName | None = None
    """The network to condense with. By default a `convnet` whose depth suits the image size."""
    evaluation: Evaluation | None = Evaluation()
    """None skips it."""

    start: Start | None = None
    """What the pixels start as: noise, random real images, or k-means picks of them."""
    iterations: int | None = Field(default=None, ge=1, le=10_000_000)
    """Fresh networks to match in."""
    lr: Rate | None = None
    """The pixels' learning rate."""
    real_images: int | None = Field(default=None, ge=1, le=65_536)
    """Real images of each class in one matching step."""
    augment: Literal[False] | DsaAugmentation | None = None
    """Drawn once for the real and the synthetic images."""

    distance: Distance | None = None
    """Between gradients: cosines unit by unit, or the squared error or cosine of them all."""
    matching_steps: int | None = Field(default=None, ge=1, le=10_000)
    """In each fresh network."""
    network_steps: int | None = Field(default=None, ge=0, le=10_000)
    """Epochs of the network on the synthetic images, between two matching steps."""
    network_lr: Rate | None = None

    changes_model: ClassVar[bool] = False

    @model_validator(mode="after")
    def _options_suit_the_method(self) -> Self:
        for names, methods in _METHODS_OF.items():
            for name in names:
                if getattr(self, name) is not None and self.method not in methods:
                    raise ValueError(
                        f"the method {self.method!r} has no `{name}`; leave it out, or use one "
                        f"of {', '.join(methods)}"
                    )
        return self

    @property
    def needs_data(self) -> bool:
        return True

    @property
    def effort(self) -> float:
        return 10.0


class Spread(Record):
    """Top-1 accuracy over seeds."""

    mean: float
    std: float | None
    """The sample's standard deviation; None for a single seed."""
    runs: tuple[float, ...]


class ArchitectureScore(Record):
    """How one architecture does on the real images that the job reports on."""

    architecture: str
    macs: int
    params: int
    epochs: float
    condensed: Spread
    random: Spread
    """After the same training on `images_per_class` whole real images a class."""


class CondenseResult(StepRecord):
    type: Literal["condense"] = "condense"
    method: Method
    images_per_class: int
    tiles: int
    """To an image."""
    image_size: tuple[int, int]
    tile_size: tuple[int, int]
    architecture: str
    expert: Literal["model", "trained"] | None
    """The job's model, one trained for the purpose, or None where none was needed."""
    iterations: int
    """Optimiser steps on the pixels."""
    split: str
    """What the trials were scored on."""
    images: int
    trials: tuple[ArchitectureScore, ...]
