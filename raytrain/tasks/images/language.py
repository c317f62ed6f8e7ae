"""Causal language models and their tokenizers: pretrained, or small and from scratch."""

from typing import Any

import torch

from raytrain.tasks.pretrained import loading

_KIND = "a causal language model (task.encoder names the image encoder)"


def small_language_model(tokenizer: Any) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def pretrained_language_model(name: str) -> Any:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM

    with loading("task.model", name, _KIND) as location:
        dtype = "auto" if torch.cuda.is_available() else torch.float32
        model = AutoModelForCausalLM.from_pretrained(location, dtype=dtype)
        # transformers loads BERT and its kin here too, and they would see the token to predict.
        masked = type(model.config) in MODEL_FOR_MASKED_LM_MAPPING
        if masked and not getattr(model.config, "is_decoder", False):
            raise ValueError("it is a masked language model.")
        return model


def pretrained_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with loading("task.model", name, _KIND) as location:
        tokenizer = AutoTokenizer.from_pretrained(location, split_special_tokens=True)
        # A folder without a tokenizer's files gives an empty one, and no error.
        if tokenizer.eos_token_id is None or not tokenizer.tokenize("a"):
            raise ValueError("it needs a tokenizer, and one with an end-of-text token.")
        return tokenizer
