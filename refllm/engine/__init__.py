"""From token ids to token ids: the cache, batching and sampling. No text here."""
