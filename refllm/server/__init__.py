"""OpenAI's and llama-server's HTTP API over a `TextModel`. docs/server.md is the manual.

A request passes `guard` (API key, CORS), `exchange` (body, SSE, disconnects) and `schema` (validation),
and reaches a handler in `openai_api`, `llama_api` or `status`. Handlers submit work to the engine through
`service` (admission control). `running` starts and stops uvicorn in a background thread.
"""
