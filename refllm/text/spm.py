"""SentencePiece BPE (Llama 2, Mistral, Gemma), run by the `sentencepiece` package.

Spaces become ▁, text is cut into characters, and the neighbours that make the best-scoring token are joined
until none can be. Byte fallback spells a character that has no token. Counterpart: `llm_tokenizer_spm`.
"""

from typing import Any

from refllm.errors import ModelFileError
from refllm.text.vocabulary import Vocabulary

BYTE_NAMES = {byte: f"<0x{byte:02X}>" for byte in range(256)}
_MAX_PIECE = 2000  # characters; the package refuses a piece of 8,000 bytes


def is_spellable(piece: str) -> bool:
    return len(piece) < _MAX_PIECE and " " not in piece and "\0" not in piece


class SpmEncoder:
    def __init__(self, vocabulary: Vocabulary, scores: list[float], byte_tokens: list[int | None]) -> None:
        import sentencepiece
        from sentencepiece import sentencepiece_model_pb2

        messages: Any = sentencepiece_model_pb2  # its classes are made at run time
        model = messages.ModelProto()
        model.trainer_spec.model_type = messages.TrainerSpec.BPE
        model.trainer_spec.byte_fallback = True
        model.normalizer_spec.name = "identity"
        model.normalizer_spec.add_dummy_prefix = False  # `Tokenizer` adds the space itself
        model.normalizer_spec.remove_extra_whitespaces = False

        # The package insists on one unknown piece and all 256 bytes, so its ids are its own.
        kinds = messages.ModelProto.SentencePiece
        model.pieces.add(piece="no token", type=kinds.UNKNOWN)
        for name in BYTE_NAMES.values():
            model.pieces.add(piece=name, type=kinds.BYTE)
        self._tokens = [vocabulary.roles["unknown"], *byte_tokens]
        reserved = set(BYTE_NAMES.values())
        try:
            for text, token in vocabulary.ids.items():
                if is_spellable(text) and token not in vocabulary.control_tokens and text not in reserved:
                    model.pieces.add(piece=text, score=scores[token])
                    self._tokens.append(token)
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise ModelFileError(f"the SentencePiece vocabulary is damaged: {error}") from error

    def __call__(self, text: str) -> list[int]:
        return [token for piece in self._processor.encode(text) if (token := self._tokens[piece]) is not None]
