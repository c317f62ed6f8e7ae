"""The shapes of the small models."""

from typing import Any

SMALL_POSITIONS = 512
_HEAD_WIDTH = 32


def small_encoder(tokenizer: Any, width: int, layers: int, dropout: float, **head: Any) -> Any:
    """The configuration of a BERT."""
    from transformers import BertConfig

    return BertConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        max_position_embeddings=SMALL_POSITIONS,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // _HEAD_WIDTH,
        num_hidden_layers=layers,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=0.0,
        **head,
    )


def small_encoder_decoder(tokenizer: Any, width: int, layers: int, dropout: float) -> Any:
    """The configuration of a BART, with `layers` in each half."""
    from transformers import BartConfig

    half = {"layers": layers, "attention_heads": width // _HEAD_WIDTH, "ffn_dim": 4 * width}
    halves: dict[str, Any] = {
        f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in half.items()
    }
    return BartConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.eos_token_id,
        forced_eos_token_id=None,
        max_position_embeddings=SMALL_POSITIONS,
        d_model=width,
        dropout=dropout,
        init_std=(2 * width) ** -0.5,  # the usual 0.02 is meant for a far wider model
        **halves,
    )
