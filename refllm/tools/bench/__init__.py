"""Speed tests, alone or taking turns with llama.cpp. Counterparts: llama-bench, llama-batched-bench."""
