"""Data sources. Each is a block of options that can stream batches for a model's inputs."""

from optimizer.data.audio import Audio
from optimizer.data.base import DataSet
from optimizer.data.images import Images
from optimizer.data.listening import Listening
from optimizer.data.loader import Loader
from optimizer.data.npy import Npy
from optimizer.data.npz import Npz
from optimizer.data.parquet import Parquet
from optimizer.data.preparation import Batch, Preparation
from optimizer.data.preprocessing import Preprocessing
from optimizer.data.random import Random
from optimizer.data.text import Text
from optimizer.data.tokenizing import Tokenizing

__all__ = ["PREPARATIONS", "SOURCES", "Batch", "DataSet", "Preparation", "preparation_of"]

# By the key that selects each in a recipe.
SOURCES: dict[str, type[DataSet]] = {
    "npz": Npz,
    "npy": Npy,
    "parquet": Parquet,
    "images": Images,
    "text": Text,
    "audio": Audio,
    "loader": Loader,
    "random": Random,
}
# The last suits any model.
PREPARATIONS: dict[str, type[Preparation]] = {
    kind.kind: kind for kind in (Preprocessing, Listening, Tokenizing, Preparation)
}


def preparation_of(data: DataSet) -> Preparation:
    """How `data` prepares its items, without those items."""
    kind = PREPARATIONS[data.kind]
    return kind.model_validate({name: getattr(data, name) for name in data.model_fields_set & kind.model_fields.keys()})
