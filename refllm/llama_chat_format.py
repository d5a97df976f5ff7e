"""The module in which llama-cpp-python's scripts look for these."""

from refllm.api.chat_handler import MTMDChatHandler, Qwen25VLChatHandler

__all__ = ["MTMDChatHandler", "Qwen25VLChatHandler"]
