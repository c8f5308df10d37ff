"""Completions as a sampler drew them: the record, its file, the engines, and other projects' formats."""

from .dump import dump_batch
from .engines.base import Engine
from .engines.collective import CollectiveEngine
from .engines.server import ServerEngine
from .engines.transformers import TransformersEngine
from .engines.vllm import VLLMEngine
from .formats.openai import from_openai, to_openai
from .formats.sglang import from_sglang, to_sglang
from .formats.vllm import from_vllm, to_vllm
from .reader import read_rollouts
from .record import Logprob, Rollout
from .request import LogprobRequest
from .tensors import join_turns, to_tensordict, to_tensors
from .writer import write_rollouts

__all__ = [
    "CollectiveEngine",
    "Engine",
    "Logprob",
    "LogprobRequest",
    "Rollout",
    "ServerEngine",
    "TransformersEngine",
    "VLLMEngine",
    "dump_batch",
    "from_openai",
    "from_sglang",
    "from_vllm",
    "join_turns",
    "read_rollouts",
    "to_openai",
    "to_sglang",
    "to_tensordict",
    "to_tensors",
    "to_vllm",
    "write_rollouts",
]
