"""A real, tiny checkpoint, with a byte-level tokenizer and sampling defaults that must never be used."""

import torch

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
VOCAB, END, CONTEXT = 257, 256, 128


def save(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(eos_token_id=END, initializer_range=0.4, attention_dropout=0.5, **sizes)
        )
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=2, repetition_penalty=3.0, suppress_tokens=list(range(100)), eos_token_id=END
    )
    model.save_pretrained(folder)
    return str(folder)
