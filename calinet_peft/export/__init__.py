"""Send an adapter elsewhere: merge it into a plain model or a GGUF file, or upload it to the Hub."""
