"""Reading and writing GGUF files."""

from ferrule.gguf.reader import File, Keys, open
from ferrule.gguf.tensor import Tensor
from ferrule.gguf.writer import TensorData, write, write_shards

__all__ = ["File", "Keys", "Tensor", "TensorData", "open", "write", "write_shards"]
