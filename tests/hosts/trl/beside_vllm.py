"""Trains beside a real vLLM on a CPU, in vLLM's environment, and saves how far each ratio was from 1.

Usage: beside_vllm.py MODEL FOLDER SETTINGS, where SETTINGS is a JSON list of `GRPOConfig`'s arguments,
each with `replays` if TRL may use the engine's kept sets.
"""

import json
import sys
from pathlib import Path

import cpu_v1  # noqa: F401
import trl
from trl.generation import vllm_client, vllm_generation
from trl_runs import build, ratio_error

from nemo_logprobs.compat.trl import GRPOTrainer

model, folder, runs = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
start_engine, engines = vllm_generation.LLM, []


def small_engine(**settings):
    """One engine serves every colocated run, as each begins by sending it the weights."""
    if not engines:
        settings.pop("gpu_memory_utilization")
        engines.append(start_engine(**settings, dtype="float32", enforce_eager=True, block_size=32))
    return engines[0]


vllm_generation.LLM = small_engine
errors = []
for settings in runs:
    if settings["vllm_mode"] == "server":  # Sending weights to a server needs CUDA, so these take one step.
        vllm_client.VLLMClient._check_weight_transfer = lambda *_: None
        vllm_generation.VLLMGeneration.sync_weights = lambda _: None
    replays = settings.pop("replays", False)
    errors.append({})
    for name, cls in {"ours": GRPOTrainer, "stock": trl.GRPOTrainer}.items():
        trainer = build(cls, model, folder, **settings)
        trainer.vllm_generation.return_sampling_mask &= replays  # vLLM before 0.28 returns no kept sets
        trainer.train()
        errors[-1][name] = ratio_error(trainer)
        errors[-1][f"{name}_kl"] = trainer.state.log_history[-2]["kl"]
(folder / "errors.json").write_text(json.dumps(errors))
