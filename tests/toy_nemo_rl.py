"""A small package named `nemo_rl`, for the tests of `install`. NeMo RL itself is not on PyPI.

It has the names that `install` relies on, and calls them from where NeMo RL does.
"""

import contextlib
import re
import sys

from nemo_logprobs.compat.nemo_rl import switch
from nemo_logprobs.compat.nemo_rl.engine import Engine

SHARD = "vocab_parallel_logits, target, vocab_start_index, vocab_end_index"
TAIL = "chunk_size, sampling_params"
BOUNDS = "vocab_start_index, vocab_end_index, chunk_size"
GROUPS = "vocab_parallel_rank, vocab_parallel_group, context_parallel_group"
FUNCTIONS = [
    f"dtensor_from_parallel_logits_to_logprobs({SHARD}, tp_group, inference_only, seq_index, {TAIL})",
    f"from_parallel_logits_to_logprobs({SHARD}, tp_group, inference_only, cp_group, {TAIL})",
    "from_parallel_logits_to_logprobs_packed_sequences(vocab_parallel_logits, target, cu_seqlens_padded, "
    f"unpacked_seqlen, vocab_start_index, vocab_end_index, group, inference_only, cp_group, {TAIL}, "
    "target_is_pre_rolled)",
    f"get_logprobs_from_vocab_parallel_logits(vocab_parallel_logits, input_ids, seq_index, {TAIL})",
    f"get_next_token_logprobs_from_logits(input_ids, next_token_logits, seq_index, {GROUPS}, "
    "sampling_params, chunk_size)",
    "from_parallel_hidden_states_to_logprobs(tensor_parallel_hidden_states, output_weight_layer, "
    "runtime_gather_output, target, vocab_start_index, vocab_end_index, tp_group, inference_only, cp_group, "
    "chunk_size)",
    f"distributed_vocab_topk(vocab_parallel_logits, k, tp_group, {BOUNDS})",
    f"gather_logits_at_global_indices(vocab_parallel_logits, global_indices, tp_group, cp_group, {BOUNDS})",
    "get_distillation_topk_logprobs_from_logits(student_logits, teacher_topk_logits, teacher_topk_indices, "
    f"zero_outside_topk, calculate_entropy, {GROUPS})",
    "vocab_parallel_log_softmax(logits, temperature, tp_group)",
]
CLASSES = {
    "DistributedCrossEntropy": "student_logits, target_logits, group",
    "DistributedLogprob": f"{SHARD}, group",
    "ChunkedDistributedEntropy": "vocab_parallel_logits, chunk_size, tp_group",
    "ChunkedDistributedGatherLogprob": f"vocab_parallel_logits, global_indices, {BOUNDS}, tp_group",
}

OPTIONAL = (
    "seq_index|chunk_size|sampling_params|cp_group|inference_only|target_is_pre_rolled|calculate_entropy"
)
TEMPER = """
def apply_temperature_scaling(logits, sampling_params):
    return logits if sampling_params is None else logits.div_(sampling_params.temperature)
"""


def with_defaults(function):
    """From its first optional parameter on."""
    first = re.search(OPTIONAL, function)
    start = first.start() if first else len(function)
    return function[:start] + re.sub(r"(\w+)", r"\1=None", function[start:])


FILES = {
    "distributed/model_utils": "".join(f"def {with_defaults(function)}: ...\n" for function in FUNCTIONS)
    + "".join(
        f"class {name}:\n  apply = None\n  def forward(ctx, {of}, inference_only=False): ...\n"
        for name, of in CLASSES.items()
    ),
    "algorithms/logits_sampling_utils": """
def need_top_k_or_top_p_filtering(sampling_params):
    return sampling_params.top_p != 1

def score_by_sorting(logits, ids, params):
    ascending, order = logits[:, :-1].sort(stable=True)
    dropped = ascending.softmax(2).cumsum(2) <= 1 - (params.top_p if params else 1)
    filtered = logits[:, :-1].masked_fill(dropped.scatter(2, order, dropped), -float("inf"))
    return filtered.log_softmax(2).gather(2, ids[:, 1:, None])[..., 0].nan_to_num(neginf=0)
""",
    "algorithms/loss/utils": """
from nemo_rl.distributed.model_utils import get_next_token_logprobs_from_logits

def prepare(logits, ids, params):
    return get_next_token_logprobs_from_logits(ids, logits, None, None, None, None, params, None)
""",
    "algorithms/grpo": """
from .logits_sampling_utils import need_top_k_or_top_p_filtering

def setup_fused(params):
    assert not need_top_k_or_top_p_filtering(params)
""",
    "distributed/worker_groups": """
class RayWorkerBuilder:
    def __init__(self, ray_actor_class_fqn, *args, **kwargs):
        self.args, self.kwargs = args, kwargs
""",
    "models/generation/interfaces": "class GenerationConfig:\n    bad_words: list\n",
    "models/automodel/train": TEMPER
    + """
from nemo_rl.algorithms.logits_sampling_utils import score_by_sorting

class LogprobsPostProcessor:
    def __init__(self, sampling_params):
        self.sampling_params = sampling_params

    def __call__(self, logits, processed_inputs):
        return self._compute_local_logprobs(logits, processed_inputs.input_ids)

    def _compute_local_logprobs(self, logits, input_ids):
        return score_by_sorting(logits, input_ids, self.sampling_params)
""",
    "models/policy/workers/dtensor_policy_worker": """
from nemo_rl.algorithms.logits_sampling_utils import score_by_sorting
from nemo_rl.distributed.model_utils import get_logprobs_from_vocab_parallel_logits

def pack_sequences(input_ids, input_lengths):
    return input_ids.flatten()[None], None, None

class DTensorPolicyWorkerImpl:
    def _apply_temperature_scaling(self, logits):
        return logits / self.sampling_params.temperature

    def get_logprobs(self, logits, ids):
        logits = self._apply_temperature_scaling(logits)
        if hasattr(logits, "to_local"):
            return get_logprobs_from_vocab_parallel_logits(logits, ids, sampling_params=self.sampling_params)
        return score_by_sorting(logits, ids, self.sampling_params)

class Actor(DTensorPolicyWorkerImpl):  # Ray copies each method to the actor's class.
    _apply_temperature_scaling = DTensorPolicyWorkerImpl._apply_temperature_scaling
""",
    "models/megatron/train": TEMPER
    + """
from nemo_rl.distributed import model_utils

def forward_with_post_processing_fn(batch, model, post_processing_fn, sampling_params, fused):
    hidden, weight, ids = batch
    if not model.module.post_process:
        out = hidden.clone()
    elif fused:
        head = model_utils.from_parallel_hidden_states_to_logprobs
        out = head(hidden, weight, False, ids, 0, len(weight), None)
    else:
        out = hidden.transpose(0, 1) @ weight.T
    apply_temperature_scaling(out, sampling_params)
    return out, post_processing_fn
""",
}


@contextlib.contextmanager
def toy_nemo_rl(folder, edit=("", "")):
    """Makes it importable, with one replacement in its source. Afterwards it, and `install`, are gone."""
    for name, text in FILES.items():
        path = folder / "nemo_rl" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace(*edit))
    (folder / "pyproject.toml").write_text('vllm = ["vllm==0.25.1 ; a"]\nsglang = ["sglang==0.5.12.post1"]')
    before = list(sys.path), list(sys.meta_path)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        switch._engine, switch._sample_grad_below = Engine(), None
        sys.path[:], sys.meta_path[:] = before
        for name in [name for name in sys.modules if name.partition(".")[0] == "nemo_rl"]:
            del sys.modules[name]
