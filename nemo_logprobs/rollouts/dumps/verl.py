"""verl's `DataProto.save_to_disk` writes a pickle. Loading one can run code, so the user converts it."""

from __future__ import annotations

_CONVERSION = """\
from verl import DataProto
from nemo_logprobs.rollouts import dump_batch
batch = DataProto.load_from_disk({path!a}).batch
dump_batch("rollouts.jsonl", batch["input_ids"], batch["response_mask"], batch["rollout_log_probs"],
           batch.get("old_log_probs", None), attention_mask=batch["attention_mask"])"""


def refusal(path: str) -> str:
    return (
        f"{path} is a pickle, which could run code, so it is not loaded. If it is a verl DataProto that you "
        f"trust, convert it with these lines, where verl is installed:\n\n{_CONVERSION.format(path=path)}\n\n"
        "Then check rollouts.jsonl, with --config or the sampling flags. verl records rollout_log_probs only "
        "with actor_rollout_ref.rollout.calculate_log_probs on."
    )
