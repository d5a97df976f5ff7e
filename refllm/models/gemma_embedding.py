"""EmbeddingGemma: Gemma 3 as an encoder. Counterpart: `src/models/gemma-embedding.cpp`.

Attention is bidirectional, and a sliding window reaches as far forward as back. Two dense layers follow the
pooling; `pooling.py` runs those.
"""

from dataclasses import replace

from refllm.files import ModelFile
from refllm.models.config import Config
from refllm.models.encoder import EncoderModel, with_symmetric_window
from refllm.models.gemma3 import Gemma3Model
from refllm.models.weights import Weights


class GemmaEmbeddingModel(EncoderModel, Gemma3Model):
    @classmethod
    def read_config(cls, file: ModelFile) -> Config:
        cfg = Config.read(file, neox=True, causal=False)
        return replace(with_symmetric_window(cfg, file, period=6), qk_norm=True)

    def load_output(self, weights: Weights) -> None:
        self.output_norm = weights.vector("output_norm", self.config.width)
        weights.skip(output=(self.config.n_vocab, self.config.width))
