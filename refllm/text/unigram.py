"""Unigram (XLM-R, T5), run by the `sentencepiece` package. Counterpart: llama.cpp's `llm_tokenizer_ugm`.

A character map normalizes the text, and spaces become ▁. Each token has a log-probability, and the Viterbi
algorithm finds the most probable way to spell the text. A run of unknown characters is one unknown token.
"""

from typing import Any

import numpy as np

from refllm.errors import ModelFileError
from refllm.files import ModelFile
from refllm.text.spm import is_spellable
from refllm.text.vocabulary import TokenType, Vocabulary

_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def read_character_map(file: ModelFile) -> bytes:
    data = file.get(_CHARACTER_MAP, np.ndarray, np.empty(0, np.uint8)).tobytes()
    if data and not _is_sound(data):
        raise ModelFileError(f"{_CHARACTER_MAP} is damaged")
    return data


def _is_sound(character_map: bytes) -> bool:
    """The package follows the map's links unchecked. It is a size, a double-array trie, and C strings."""
    size = int.from_bytes(character_map[:4], "little")
    strings = character_map[4 + size :]
    if not size or size % 1024 or not strings.endswith(b"\0"):
        return False
    units = np.frombuffer(character_map, "<u4", size // 4, offset=4).astype(np.int64)
    nodes = np.union1d([0], np.flatnonzero(units < 2**31))  # the other units are offsets of strings
    offsets = (units[nodes] >> 10) << np.where(units[nodes] & 512, 8, 0)
    children = nodes ^ offsets
    if children.max() >= len(units):
        return False
    leaves = children[(units[nodes] & 256) > 0]
    return bool(np.all(units[leaves] % 2**31 < len(strings)))


class UnigramEncoder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        scores: list[float],
        character_map: bytes,
        merge_spaces: bool,
        prefixed: bool,
    ) -> None:
        """With `prefixed`, each text comes with a space in front, which a blank one should not have."""
        import sentencepiece
        from sentencepiece import sentencepiece_model_pb2

        messages: Any = sentencepiece_model_pb2  # its classes are made at run time
        model = messages.ModelProto()
        model.trainer_spec.model_type = messages.TrainerSpec.UNIGRAM
        model.normalizer_spec.precompiled_charsmap = character_map
        model.normalizer_spec.remove_extra_whitespaces = merge_spaces
        model.normalizer_spec.add_dummy_prefix = merge_spaces  # merging strips the one that `Tokenizer` adds
        self._drops_blank_prefix = prefixed and not merge_spaces
        model.pieces.add(piece="no token", type=messages.ModelProto.SentencePiece.UNKNOWN)
        self._tokens = [vocabulary.roles["unknown"]]  # by the package's own ids
        try:
            for text, token in vocabulary.ids.items():
                if vocabulary.types[token] == TokenType.NORMAL and is_spellable(text):
                    model.pieces.add(piece=text, score=scores[token])
                    self._tokens.append(token)
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise ModelFileError(f"the Unigram vocabulary is damaged: {error}") from error

    def __call__(self, text: str) -> list[int]:
        if self._drops_blank_prefix and not self._processor.normalize(text).strip("▁"):
            text = text[1:]
        return [token for piece in self._processor.encode(text) if (token := self._tokens[piece]) is not None]
