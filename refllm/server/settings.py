"""The server's configuration, and the fixed limits on every request."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from refllm.api import ChatOptions, GenerationOptions

MAX_NESTING = 64
MAX_VALUES = 2**20  # in one body, counted by its commas and opening brackets
MAX_TEXTS = 1024  # in one prompt that mixes texts with ids
MAX_CHOICES = 128  # prompts times n
MAX_EMBEDDINGS = 2048
MAX_MESSAGES = 10_000
MAX_SCHEMA_CHARACTERS = 2**19  # of a grammar, a schema, or all the tools
MAX_TOP_LOGPROBS = 100
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIASES = 2**14
MAX_SAMPLERS = 16  # stages in a chain; there are 12 kinds
MAX_LOGPROBS = 2**19  # in one reply, counting each token and each of its alternatives
MAX_EMBEDDING_VALUES = 2**23  # in one reply
MAX_PREPARATION_S = 5.0  # of CPU time, for a request's templates, tokenizing and grammars
SMALL_BODY_BYTES = 2**15  # a larger body is parsed and prepared in the thread for costly requests
MAX_LARGE_BODIES = 8  # the larger bodies in memory may add up to this many times --max-body-size


def max_characters(n_ctx: int) -> int:
    """A prompt's limit. Longer text cannot fit the context, and tokenizing it to find out would be slow."""
    return max(2**20, 32 * n_ctx)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = "127.0.0.1"
    port: int = 8080
    ssl_key_file: str | None = None
    ssl_cert_file: str | None = None
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    max_body_bytes: int = 16 * 2**20
    max_queue: int = 128  # sequences that may wait, beyond those being generated
    timeout_s: float = 600.0  # for a client that stops sending or reading
    ping_s: float = 30.0  # between SSE keep-alive comments
    drain_s: float = 30.0
    page: bool = True
    slots: bool = True

    aliases: Sequence[str] = ()
    generation: GenerationOptions = field(default_factory=GenerationOptions)  # a request's defaults
    chat: ChatOptions = field(default_factory=ChatOptions)
    prefill_assistant: bool = True
    suffix_first: bool = False  # in fill-in-the-middle prompts
    pooling: str | None = None
    truncate_embeddings: bool = False
    max_models: int = 4  # loaded at once; 0 is no limit
    sleep_idle_s: float = -1  # after which an unused model is unloaded; -1 is never
