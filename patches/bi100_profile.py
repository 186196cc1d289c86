"""The names that vendor model code imports from vLLM, served by vllm-probe."""

from vllm_probe import (
    bi100_profile_count,
    bi100_profile_event_enabled,
    bi100_profile_flush,
    bi100_profile_transaction,
    bi100_timer,
)

__all__ = [
    "bi100_profile_count",
    "bi100_profile_event_enabled",
    "bi100_profile_flush",
    "bi100_profile_transaction",
    "bi100_timer",
]
