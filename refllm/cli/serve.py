"""`refllm serve`. Counterpart: llama-server."""

import argparse
import gc
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from refllm.cli.generation_flags import (
    add_chat_arguments,
    add_generation_arguments,
    chat_options,
    generation_options,
)
from refllm.cli.image_flags import add_image_arguments, image_sources
from refllm.cli.load_flags import add_load_arguments, command_log, load_model
from refllm.cli.parser import flag
from refllm.errors import InvalidInputError

if TYPE_CHECKING:
    from refllm.api import GenerationOptions, TextModel
    from refllm.server.model_pool import CatalogEntry
    from refllm.server.settings import ServerSettings

logger = logging.getLogger(__name__)

DEFAULT_PARALLEL = 4

_FOR_ONE_MODEL = {
    "model": "-m",
    "hf_repo": "-hf",
    "alias": "--alias",
    "lora": "--lora",
    "lora_scaled": "--lora-scaled",
    "control_vector": "--control-vector",
    "control_vector_scaled": "--control-vector-scaled",
    "mmproj": "--mmproj",
    "spec_draft_model": "-md",
    "spec_draft_hf": "-hfd",
}
# llama-server's, which llama.vim and llama.vscode tell their users to run. A second model is the draft.
_FIM_PRESETS = {
    "--fim-qwen-1.5b-default": ["Qwen2.5-Coder-1.5B"],
    "--fim-qwen-3b-default": ["Qwen2.5-Coder-3B"],
    "--fim-qwen-7b-default": ["Qwen2.5-Coder-7B"],
    "--fim-qwen-30b-default": ["Qwen3-Coder-30B-A3B-Instruct"],
    "--fim-qwen-7b-spec": ["Qwen2.5-Coder-7B", "Qwen2.5-Coder-0.5B"],
    "--fim-qwen-14b-spec": ["Qwen2.5-Coder-14B", "Qwen2.5-Coder-0.5B"],
}


class _FimPreset(argparse.Action):
    """Changes defaults, so other flags win wherever they stand."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, *unused: object) -> None:
        values: dict[str, object] = {"port": 8012, "ubatch_size": 1024, "ctx_size": 0, "cache_reuse": 256}
        sources = [("hf_repo", "hf_file"), ("spec_draft_hf", "spec_draft_model")]
        for name, (repo, file) in zip(self.const, sources, strict=False):
            values |= {repo: f"ggml-org/{name}-Q8_0-GGUF", file: f"{name.lower()}-q8_0.gguf"}
        for name, value in values.items():
            if getattr(args, name) == parser.get_default(name):
                setattr(args, name, value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    toggle = {"action": argparse.BooleanOptionalAction, "default": True}
    g = parser.add_argument_group("server")
    flag(g, "--host", "the address to listen on (default: 127.0.0.1)", "HOST", default="127.0.0.1")
    flag(g, "--port", "default: 8080; 0 takes a free one", "PORT", type=int, default=8080)
    flag(g, "-np --parallel", f"sequences generated at once (default: {DEFAULT_PARALLEL})", "N_PARALLEL",
         type=int, default=-1)  # fmt: skip
    flag(g, "-a --alias", "the model's name in replies", "ALIAS", default="", metavar="NAME,...")
    flag(g, "--cache-prompt", "prefix caching: reuse earlier requests' KV cache", "CACHE_PROMPT", **toggle)
    flag(g, "--cache-reuse", "also reuse runs of N tokens that an edit has moved; approximate", "CACHE_REUSE",
         type=int, default=0)  # fmt: skip
    flag(g, "--prefill-assistant", "continue a last message that is the assistant's", "PREFILL_ASSISTANT",
         **toggle)  # fmt: skip
    flag(g, "-r --reverse-prompt", "a stop string, for requests with none", action="append", default=[],
         metavar="TEXT")  # fmt: skip
    flag(g, "-sp --special", "spell out control tokens in replies", action="store_true")
    flag(g, "--spm-infill", "put the suffix before the prefix in /infill", action="store_true")
    flag(g, "--pooling", "of embeddings (default: the file's, or mean)", "POOLING",
         choices=("none", "mean", "cls", "last", "rank"))  # fmt: skip
    flag(
        g,
        "--rerank --reranking",
        "the same as --pooling rank",
        "RERANKING",
        dest="reranking",
        action="store_true",
    )
    flag(g, "--truncate-embeddings", "cut an input that is longer than the context", action="store_true")
    flag(g, "--ui --webui", "serve the chat page", "UI", **toggle)
    flag(g, "--slots", "serve /slots", "ENDPOINT_SLOTS", **toggle)
    flag(g, "--metrics --embedding --embeddings", "these are always served", action="store_true")

    g = parser.add_argument_group("several models")
    flag(g, "--models-dir", "serve every model in this folder, each loaded when a request names it",
         "MODELS_DIR", metavar="DIR")  # fmt: skip
    flag(g, "--models-max", "most models loaded at once; 0 is no limit (default: 4)", "MODELS_MAX", type=int,
         default=4)  # fmt: skip
    flag(g, "--sleep-idle-seconds", "unload a model that is unused for so long (default: -1, never)",
         type=float, default=-1)  # fmt: skip

    g = parser.add_argument_group("presets for code completion in editors (the model is downloaded)")
    for names, repos in _FIM_PRESETS.items():
        flag(g, names, ", drafted by ".join(repos), action=_FimPreset, nargs=0, const=repos)

    g = parser.add_argument_group("access and limits")
    flag(g, "--api-key", "require one of these (or set LLAMA_API_KEY)", action="append", metavar="KEY,...")
    flag(g, "--api-key-file", "the same, one to a line", "API_KEY_FILE", metavar="FILE")
    flag(g, "--cors-origins", "web pages that may use the server, or *", "CORS_ORIGINS", default="",
         metavar="URL,...")  # fmt: skip
    flag(g, "--ssl-cert-file", "serve HTTPS with this PEM certificate", "SSL_CERT_FILE", metavar="FILE")
    flag(g, "--ssl-key-file", "and this key", "SSL_KEY_FILE", metavar="FILE")
    flag(g, "--max-body-size", "in MiB (default: 16)", type=float, default=16)
    flag(g, "--max-queue", "sequences that may wait (default: 128)", type=int, default=128)
    flag(g, "-to --timeout", "seconds for a client that stalls (default: 600)", "TIMEOUT", type=float,
         default=600)  # fmt: skip
    flag(g, "--sse-ping-interval", "seconds; -1 sends none (default: 30)", "SSE_PING_INTERVAL", type=float,
         default=30)  # fmt: skip
    flag(g, "--drain-timeout", "seconds for requests to finish after SIGTERM (default: 30)", type=float,
         default=30)  # fmt: skip

    add_load_arguments(parser)
    add_generation_arguments(parser)
    add_chat_arguments(parser)
    add_image_arguments(parser, serving=True)


def run(args: argparse.Namespace) -> None:
    from refllm.server.guard import is_loopback
    from refllm.server.running import Server

    settings = server_settings(args)
    with (
        command_log(args),
        _server_process() as signals,
        suppress(KeyboardInterrupt),
        ExitStack() as later,  # the model is loaded after the server starts, and must outlive it
        Server(settings) as server,
    ):
        logger.info("listening on %s", server.url)
        if not (settings.api_keys or is_loopback(settings.host)):
            logger.warning("anyone who can reach this address can use the model; see --api-key")
        if args.models_dir is None:
            model, defaults = _load(args, settings)
            later.enter_context(model)
            start = partial(server.serve, model, defaults, partial(_load, args, settings))
        else:
            start = partial(server.serve_on_demand, partial(model_loaders, args, settings))
        if signals:
            return
        with suppress(KeyboardInterrupt):
            start()
            logger.info("ready at %s", server.url)
            server.wait()
        logger.info("stopping once the requests under way are done; interrupt again to cancel them")
        server.drain()


def model_loaders(args: argparse.Namespace, settings: "ServerSettings") -> dict[str, "CatalogEntry"]:
    from refllm.server.model_folder import find_models
    from refllm.server.model_pool import CatalogEntry

    loaders = {}
    for name, paths in find_models(Path(args.models_dir)).items():
        own_args = argparse.Namespace(**vars(args) | {"model": paths.model, "mmproj": paths.projector})
        loaders[name] = CatalogEntry(partial(_load, own_args, settings), paths.model)
    return loaders


def _load(args: argparse.Namespace, settings: "ServerSettings") -> tuple["TextModel", "GenerationOptions"]:
    from refllm.server.warm_up import warm_up

    with ExitStack() as on_failure:
        n_sequences = DEFAULT_PARALLEL if args.parallel == -1 else args.parallel
        model = on_failure.enter_context(load_model(args, n_sequences=n_sequences))
        defaults = _request_defaults(args, model)
        warm_up(model, replace(settings, generation=defaults))
        on_failure.pop_all()
    gc.freeze()  # otherwise each full collection walks the vocabulary and stalls every stream
    return model, defaults


def server_settings(args: argparse.Namespace) -> "ServerSettings":
    from refllm.engine.sampling import check_number
    from refllm.server.settings import ServerSettings

    check_number("--port", args.port, low=0, high=65535)
    check_number("-np", 1 if args.parallel == -1 else args.parallel, low=1)
    check_number("--max-body-size", args.max_body_size, low=0.001)
    check_number("--max-queue", args.max_queue, low=0)
    check_number("--timeout", args.timeout, low=0.001, high=10**9)
    check_number("--sse-ping-interval", args.sse_ping_interval, high=10**9)
    check_number("--drain-timeout", args.drain_timeout, low=0, high=10**6)
    check_number("--models-max", args.models_max, low=0)
    check_number("--sleep-idle-seconds", args.sleep_idle_seconds, high=10**9)
    if args.models_dir is not None:
        if not (args.models_dir and Path(args.models_dir).is_dir()):
            raise InvalidInputError(f"--models-dir {args.models_dir!r} is not a folder")
        for name, spelled in _FOR_ONE_MODEL.items():
            if getattr(args, name):
                raise InvalidInputError(f"{spelled} is for one model, so it cannot go with --models-dir")
    if args.ssl_key_file and not args.ssl_cert_file:
        raise InvalidInputError("--ssl-key-file needs --ssl-cert-file")
    return ServerSettings(
        host=args.host,
        port=args.port,
        ssl_key_file=args.ssl_key_file,
        ssl_cert_file=args.ssl_cert_file,
        api_keys=_api_keys(args),
        cors_origins=_origins(args.cors_origins),
        max_body_bytes=int(args.max_body_size * 2**20),
        max_queue=args.max_queue,
        timeout_s=args.timeout,
        ping_s=args.sse_ping_interval,
        drain_s=args.drain_timeout,
        page=args.ui,
        slots=args.slots,
        aliases=_items(args.alias),
        generation=_request_defaults(args),
        chat=replace(chat_options(args), image_sources=image_sources(args)),
        prefill_assistant=args.prefill_assistant,
        suffix_first=args.spm_infill,
        pooling=_pooling(args),
        truncate_embeddings=args.truncate_embeddings,
        max_models=args.models_max,
        sleep_idle_s=args.sleep_idle_seconds,
    )


def _pooling(args: argparse.Namespace) -> str | None:
    pooling = "rank" if args.reranking else args.pooling
    # Of a folder's models only some are rerankers, and their files show it.
    return None if pooling == "rank" and args.models_dir else pooling


def _request_defaults(args: argparse.Namespace, model: "TextModel | None" = None) -> "GenerationOptions":
    from refllm.text.escapes import expand_escapes

    return replace(
        generation_options(args, model),
        stop=[expand_escapes(text) for text in args.reverse_prompt],
        special=args.special,
        cache_prompt=args.cache_prompt,
        cache_reuse=args.cache_reuse,
    )


def _api_keys(args: argparse.Namespace) -> list[str]:
    """Asking for a key and giving none, as an unset shell variable does, must not leave the server open."""
    from refllm.files import read_text

    given = args.api_key or ([os.environ["LLAMA_API_KEY"]] if os.environ.get("LLAMA_API_KEY") else [])
    keys = [key for text in given for key in _items(text)]
    if args.api_key_file is not None:
        lines = map(str.strip, read_text(args.api_key_file).splitlines())
        keys += [line for line in lines if line and not line.startswith("#")]
    if not keys and (given or args.api_key_file is not None):
        raise InvalidInputError("an API key was asked for, but it is empty")
    return keys


def _origins(text: str) -> list[str]:
    origins = [origin.lower().rstrip("/") for origin in _items(text)]
    origins = [origin for origin in origins if origin != "localhost"]  # llama-server's word for our default
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
            raise InvalidInputError(f"--cors-origins {origin!r}: expected *, or a form like http://host:3000")
    return origins


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


@contextmanager
def _server_process() -> Iterator[list[int]]:
    """Treat SIGTERM as Ctrl+C, and shorten the GIL's switch interval so that parsing cannot stall the engine.

    Yields the signals received, because an exception raised inside one of Numba's callbacks is swallowed.
    """
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):
            undo.callback(signal.signal, number, signal.signal(number, interrupt))
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(0.0005)
        yield received
