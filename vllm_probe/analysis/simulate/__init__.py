"""A model of vLLM's scheduler, which replays recorded requests to predict what a change will do."""
