"""Text in, text out: `TextModel` joins the tokenizer, the chat template and the engine.

The command line, the server and `Llama` are all built on it:

    with TextModel(path, LoadOptions(n_ctx=2048)) as model:
        prompt = model.chat_prompt([{"role": "user", "content": "Hello"}])
        for piece in model.generate(prompt, GenerationOptions(sampling=Sampling(temperature=0))):
            print(piece.text, end="")
"""

from refllm.api.chat import ChatOptions, ChatPrompt
from refllm.api.drafting import Drafting
from refllm.api.generation import Generation, GenerationOptions, Piece
from refllm.api.image_sources import ImageSources
from refllm.api.loading import LoadOptions
from refllm.api.replies import ChatReply, CompletionReply, embedding_reply
from refllm.api.text_model import TextModel
from refllm.engine.grammar import Grammar
from refllm.engine.sampling import Sampling

__all__ = [
    "ChatOptions",
    "ChatPrompt",
    "ChatReply",
    "CompletionReply",
    "Drafting",
    "Generation",
    "GenerationOptions",
    "Grammar",
    "ImageSources",
    "LoadOptions",
    "Piece",
    "Sampling",
    "TextModel",
    "embedding_reply",
]
