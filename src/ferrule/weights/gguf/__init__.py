"""GGUF files, presented as the config, tensors and tokenizer settings of a usual checkpoint."""
