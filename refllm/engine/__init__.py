"""From token ids to token ids: continuous batching, the paged KV cache, speculation and sampling. No text.

Read `runner`, then `scheduler`, `job`, `pages` and `prefix_cache`. `stage` is where the tensors are;
`speculation` and `samplers` stand alone, and `overlap` is what a GPU adds to the scheduler.
"""
