"""Reports on saved files. Nothing here needs torch, vLLM or a running server."""
