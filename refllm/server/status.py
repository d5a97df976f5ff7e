"""The endpoints that describe the model and the load. They never wait for a forward pass."""

import math
from collections import Counter
from pathlib import Path

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from refllm.api import Generation, TextModel
from refllm.engine.job import Job
from refllm.server import reports
from refllm.server.exchange import state_of
from refllm.server.failures import HttpError, printable
from refllm.server.model_folder import only_embeds
from refllm.server.model_pool import ModelPool
from refllm.server.schema import Json
from refllm.server.service import Service

_VOCABULARY_TYPES = {
    "llama": 1,
    "gpt2": 2,
    "gemma4": 2,
    "whitespace": 2,
    "bert": 3,
    "t5": 4,
}  # llama.cpp's numbers

# What a client can count on with any template: `ChatTemplate` emulates what the template lacks.
_TEMPLATE_CAPABILITIES = {
    "supports_string_content": True,
    "supports_typed_content": True,
    "supports_tools": True,
    "supports_tool_calls": True,
    "supports_parallel_tool_calls": True,
    "supports_system_role": True,
    "supports_object_arguments": True,
}
_TEMPLATE_VARIABLES = ("preserve_reasoning", "reasoning_effort")


async def health(request: Request) -> Response:
    pool = state_of(request).models
    if pool.catalog is None:
        raise HttpError(503, "Loading model")
    service = pool.loaded(pool.only) if pool.only else None  # of several, one's trouble is not the server's
    if service and (problem := service.model.engine.runner.problem):
        raise HttpError(503, problem)
    return JSONResponse({"status": "ok"})


async def models(request: Request) -> Response:
    pool = state_of(request).models
    paths = pool.paths()
    data = [_model_entry(pool, name, paths.get(name)) for name in pool.names()]
    for_ollama = [_ollama_entry(name, pool.loaded(name)) for name in pool.names()]
    return JSONResponse({"object": "list", "data": data, "models": for_ollama})


async def model(request: Request) -> Response:
    pool = state_of(request).models
    name = pool.resolve(request.path_params["name"])
    return JSONResponse(_model_entry(pool, name, pool.paths().get(name)))


def _loaded_service(request: Request) -> Service:
    """For monitoring, which must neither load a model nor keep it awake."""
    pool = state_of(request).models
    name = pool.resolve(request.query_params.get("model"))
    if service := pool.loaded(name):
        return service
    raise HttpError(503, f"the model {name} is not loaded")


def _ollama_entry(name: str, service: Service | None) -> Json:
    family = service.model.file.get("general.architecture", str) if service else ""
    details = {"parent_model": "", "format": "gguf", "family": family, "families": [family]}
    quantization = _main_format(service.model) if service else ""
    return {
        **dict.fromkeys(("modified_at", "size", "digest", "description", "parameters"), ""),
        "name": name,
        "model": name,
        "type": "model",
        "tags": [""],
        "capabilities": ["completion", "multimodal"] if service and service.model.images else ["completion"],
        "details": details | {"parameter_size": "", "quantization_level": quantization},
    }


def _model_entry(pool: ModelPool, name: str, path: Path | None) -> Json:
    service = pool.loaded(name)
    entry: Json = {
        "id": name,
        "object": "model",
        "created": service.started if service else 0,
        "owned_by": "refllm",
        "aliases": list(pool.settings.aliases or [name]),
        "tags": [],
        "status": {"value": pool.status(name)},
    }
    entry |= _model_details(service) if service else {}
    if path and only_embeds(path):
        entry["architecture"] = {"input_modalities": ["text"], "output_modalities": ["embeddings"]}
    return entry


def _model_details(service: Service) -> Json:
    model = service.model
    config = model.engine.runner.model.config
    tensors = model.file.tensors.values()
    return {
        "architecture": {
            "input_modalities": ["text", "image"] if model.images else ["text"],
            "output_modalities": ["text"],
        },
        "meta": {
            "vocab_type": _VOCABULARY_TYPES.get(model.file.get("tokenizer.ggml.model", str, "none"), 0),
            "n_vocab": model.n_vocab,
            "n_ctx": model.n_ctx,
            "n_ctx_train": config.n_ctx_train,
            "n_embd": config.width,
            "n_params": sum(math.prod(tensor.shape) for tensor in tensors),
            "size": sum(tensor.data.nbytes for tensor in tensors),
            "ftype": _main_format(model),
        },
    }


def _main_format(model: TextModel) -> str:
    formats = Counter(tensor.format.name for tensor in model.file.tensors.values() if len(tensor.shape) > 1)
    return formats.most_common(1)[0][0]


async def props(request: Request) -> Response:
    async with state_of(request).models.use(request.query_params.get("model")) as service:
        return _props(service)


def _props(service: Service) -> Response:
    model = service.model
    settings = service.settings
    bos, eos = (
        "" if token is None else model.vocabulary.piece(token).decode(errors="replace")
        for token in (model.tokenizer.bos, model.tokenizer.eos)
    )
    mentions = {f"supports_{name}": name in model.template.source for name in _TEMPLATE_VARIABLES}
    return JSONResponse(
        {
            "default_generation_settings": {
                "params": reports.generation_settings(settings.generation),
                "n_ctx": model.n_ctx,
            },
            "total_slots": model.engine.runner.n_sequences,
            "model_alias": service.name,
            "model_ftype": _main_format(model),
            "model_path": printable(str(model.path)),
            "modalities": {"vision": model.images is not None, "video": False, "audio": False},
            "endpoint_slots": settings.slots,
            "endpoint_props": False,
            "endpoint_metrics": True,
            "ui": settings.page,
            "ui_settings": {},
            "chat_template": model.template.source,
            "chat_template_caps": _TEMPLATE_CAPABILITIES | mentions,
            "bos_token": bos,
            "eos_token": eos,
            "build_info": reports.BUILD,
            "is_sleeping": False,
            "cors_proxy_enabled": False,
        }
    )


async def slots(request: Request) -> Response:
    """A slot is a place in the batch: the running jobs come first. No client's text is shown."""
    service = _loaded_service(request)
    if not service.settings.slots:
        raise HttpError(404, "/slots was turned off by --no-slots")
    engine = service.model.engine
    running = list(engine.scheduler.running)
    n_slots = engine.runner.n_sequences
    if len(running) >= n_slots and request.query_params.get("fail_on_no_slot"):
        raise HttpError(503, "no slot available")
    idle = {"n_ctx": service.model.n_ctx, "speculative": bool(engine.drafters), "is_processing": False}
    return JSONResponse(
        [{"id": i} | idle | (_busy_slot(running[i]) if i < len(running) else {}) for i in range(n_slots)]
    )


def _busy_slot(job: Job) -> Json:
    task = job.listener
    timings = job.timings
    limit = job.request.max_tokens
    next_token = {
        "has_next_token": isinstance(task, Generation),
        "has_new_line": isinstance(task, Generation) and "\n" in task.text,
        "n_remain": -1 if limit is None else limit - timings.n_generated,
        "n_decoded": timings.n_generated,
    }
    return {
        "is_processing": True,
        "id_task": job.number,
        "n_prompt_tokens": job.n_prompt,
        "n_prompt_tokens_processed": timings.n_prompt,
        "n_prompt_tokens_cache": timings.n_cached,
        "params": reports.generation_settings(task.options) if isinstance(task, Generation) else {},
        "next_token": [next_token],
    }


async def metrics(request: Request) -> Response:
    """Under llama-server's names, so that its dashboards work. A request counts once it ends."""
    service = _loaded_service(request)
    total = service.totals
    scheduler = service.model.engine.scheduler
    page_manager = service.model.engine.runner.page_manager

    def ratio(amount: float, per: float) -> float:
        return amount / per if per else 0.0

    counters = {
        "llamacpp:prompt_tokens_total": (total["n_prompt"], "Prompt tokens computed"),
        "llamacpp:prompt_tokens_cached_total": (total["n_cached"], "Prompt tokens from the prefix cache"),
        "llamacpp:prompt_seconds_total": (total["prompt_s"], "Prefill time, summed over sequences"),
        "llamacpp:tokens_predicted_total": (total["n_generated"], "Tokens generated"),
        "llamacpp:tokens_predicted_seconds_total": (total["generation_s"], "Decode time, summed likewise"),
        "llamacpp:n_decode_total": (scheduler.n_steps, "Forward passes"),
        "llamacpp:spec_decode_num_draft_tokens_total": (total["n_drafted"], "Tokens drafted"),
        "llamacpp:spec_decode_num_accepted_tokens_total": (total["n_accepted"], "Drafted tokens accepted"),
        "llamacpp:spec_decode_num_drafts_total": (total["n_drafts"], "Drafts checked"),
        "llamacpp:n_tokens_max": (service.longest, "Tokens in the longest sequence"),
    }
    gauges = {
        "llamacpp:prompt_tokens_seconds": (
            ratio(total["n_prompt"], total["prompt_s"]),
            "A sequence's mean prefill speed",
        ),
        "llamacpp:predicted_tokens_seconds": (
            ratio(total["n_generated"], total["generation_s"]),
            "A sequence's mean decode speed",
        ),
        "llamacpp:requests_processing": (len(scheduler.running), "Sequences in the batch"),
        "llamacpp:requests_deferred": (len(scheduler.waiting), "Sequences waiting for a place in it"),
        "llamacpp:n_busy_slots_per_decode": (ratio(scheduler.n_chunks, scheduler.n_steps), "Mean batch size"),
        "refllm:cache_pages": (page_manager.n_pages, "Pages that the KV cache may grow to"),
        "refllm:cache_pages_used": (
            page_manager.n_pages - page_manager.n_free,
            "Pages of running and prefix-cached sequences",
        ),
    }
    text = "".join(
        f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n{name} {value}\n"
        for kind, table in (("counter", counters), ("gauge", gauges))
        for name, (value, meaning) in table.items()
    )
    headers = {"Process-Start-Time-Unix": str(service.started)}
    return Response(text, headers=headers, media_type="text/plain; version=0.0.4")
