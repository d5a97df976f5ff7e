"""OpenAI's and llama-server's HTTP API over a `TextModel`. docs/server.md is the manual.

A request passes `guard` (who may ask), `exchange` (reading, queueing, answering) and `schema` (what it may
say), and reaches a handler in `openai_api`, `llama_api` or `status`. Those hand work to the engine through
`service`. `running` holds it all in a thread.
"""
