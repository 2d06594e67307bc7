"""An LLM inference engine with continuous batching and multi-token prediction."""

from mtp_engine.engine import Engine
from mtp_engine.types import Completion, EngineConfig, ModelError, SamplingParams, Update

__all__ = ["Completion", "Engine", "EngineConfig", "ModelError", "SamplingParams", "Update"]
