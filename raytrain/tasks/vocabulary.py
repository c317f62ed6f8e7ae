"""The tokenizer of the `small` models, learned from the training text.

It merges pairs of bytes, so it has no unknown token and gives text in any script back as it was.
"""

from collections.abc import Iterable
from typing import Any

PAD, START, END = "<pad>", "<s>", "</s>"
SMALLEST = 259  # every byte, and those three


def learn_vocabulary(texts: Iterable[str], size: int = 4000, lowercase: bool = False) -> str:
    """At most `size` tokens, as a string to save with the run. The same texts give the same one."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
    from tokenizers.trainers import BpeTrainer

    tokenizer = Tokenizer(models.BPE())
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", 1, 0)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{START} $A {END}",
        pair=f"{START} $A {END} $B {END}",
        special_tokens=[(START, 1), (END, 2)],
    )
    trainer = BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[PAD, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def tokenizer_for(vocabulary: str) -> Any:
    """A transformers tokenizer, which puts `bos_token` before a text and `eos_token` after it."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(vocabulary),
        pad_token=PAD,
        bos_token=START,
        eos_token=END,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        split_special_tokens=True,  # "<s>" in a text is only text
    )
