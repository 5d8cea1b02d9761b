"""Data sources. Each is a block of options that can stream batches for a model's inputs."""

from optimizer.data.base import Batch, DataSet
from optimizer.data.images import Images
from optimizer.data.loader import Loader
from optimizer.data.npz import Npz
from optimizer.data.random import Random
from optimizer.data.text import Text

__all__ = ["SOURCES", "Batch", "DataSet"]

# By the key that selects each in a recipe.
SOURCES: dict[str, type[DataSet]] = {"npz": Npz, "images": Images, "text": Text, "loader": Loader, "random": Random}
