"""From token ids to token ids: the cache, batching and sampling. No text here.

Read `runner`, then `scheduler` and `prefix_cache`; `samplers` stands alone.
"""
