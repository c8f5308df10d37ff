"""The vocabulary-parallel functions of `nemo_rl.distributed.model_utils`, and `install` to switch to them.

They keep NeMo RL's signatures and conventions. The logits are already tempered, so no temperature is applied.
A token outside the kept set gives -inf and no gradient, except in calls through `install`. The wrappers
shift the targets and return float32 [B, S - 1]. Those that take a context-parallel group sum the gradient
over it; those that take `seq_index` don't. The classes are used as NeMo RL's are: through `apply`.

`top_k=` and `top_p=` are another way to pass `sampling_params`. `chunk_size` changes nothing, since there
is no vocabulary-sized temporary to bound.
"""

from .common import TrainingSamplingParams
from .distillation import (
    ChunkedDistributedEntropy,
    ChunkedDistributedGatherLogprob,
    DistributedCrossEntropy,
    distributed_vocab_topk,
    gather_logits_at_global_indices,
    get_distillation_topk_logprobs_from_logits,
    vocab_parallel_log_softmax,
)
from .fused import from_parallel_hidden_states_to_logprobs
from .logprobs import (
    DistributedLogprob,
    dtensor_from_parallel_logits_to_logprobs,
    from_parallel_logits_to_logprobs,
    from_parallel_logits_to_logprobs_packed_sequences,
    get_logprobs_from_vocab_parallel_logits,
    get_next_token_logprobs_from_logits,
)
from .switch import install

__all__ = [
    "ChunkedDistributedEntropy",
    "ChunkedDistributedGatherLogprob",
    "DistributedCrossEntropy",
    "DistributedLogprob",
    "TrainingSamplingParams",
    "distributed_vocab_topk",
    "dtensor_from_parallel_logits_to_logprobs",
    "from_parallel_hidden_states_to_logprobs",
    "from_parallel_logits_to_logprobs",
    "from_parallel_logits_to_logprobs_packed_sequences",
    "gather_logits_at_global_indices",
    "get_distillation_topk_logprobs_from_logits",
    "get_logprobs_from_vocab_parallel_logits",
    "get_next_token_logprobs_from_logits",
    "install",
    "vocab_parallel_log_softmax",
]
