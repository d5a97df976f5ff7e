"""OpenAI's and llama-server's HTTP API over a `TextModel`. docs/server.md is the manual.

A request passes `guard` (API key, CORS), `exchange` (body, SSE, disconnects) and `schema` (validation),
gets its model from `model_pool`, and reaches a handler in `openai_api`, `llama_api` or `status`. Handlers
submit work to the engine through `service` (admission control). The Responses and Messages APIs are
translated to a chat by their `_request` modules, and back by their `_api` modules.
`running` starts and stops uvicorn.
"""
