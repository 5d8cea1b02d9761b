"""Data sources. Each is a block of options that can stream batches for a model's inputs."""

from optimizer.data.audio import Audio
from optimizer.data.base import DataSet
from optimizer.data.beir import Beir
from optimizer.data.images import Images
from optimizer.data.loader import Loader
from optimizer.data.npy import Npy
from optimizer.data.npz import Npz
from optimizer.data.parquet import Parquet
from optimizer.data.random import Random
from optimizer.data.text import Text

__all__ = ["SOURCES", "DataSet"]

# By the key that selects each in a recipe.
SOURCES: dict[str, type[DataSet]] = {
    "npz": Npz,
    "npy": Npy,
    "parquet": Parquet,
    "images": Images,
    "text": Text,
    "beir": Beir,
    "audio": Audio,
    "loader": Loader,
    "random": Random,
}
