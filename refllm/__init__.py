"""Run GGUF language models in nothing but Python."""

import logging
from pathlib import Path

__version__ = "0.1.0"

# In a checkout, quant/ and backends/ lie beside this folder; a wheel puts them inside it.
if not (Path(__file__).parent / "quant").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

logging.getLogger("refllm").addHandler(logging.NullHandler())
