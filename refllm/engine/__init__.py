"""From token ids to token ids: the cache, batching, speculation and sampling. No text here.

Read `runner`, then `scheduler`, `job` and `prefix_cache`. `stage` is where the tensors are; `speculation` and
`samplers` stand alone.
"""
