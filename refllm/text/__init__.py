"""Everything between people's text and token ids: tokenizers, chat templates and the reading of replies."""

from refllm.text.chat_template import ChatTemplate
from refllm.text.reply_format import ReplyFormat
from refllm.text.reply_parser import ReplyParser
from refllm.text.stream import TextStream
from refllm.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "ReplyFormat", "ReplyParser", "TextStream", "Tokenizer"]
