"""The vLLM engine, adapters and tokenization: what evaluation, the value model and training share."""
