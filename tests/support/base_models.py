"""A tiny base model: it has no chat template, no chat markers, and no spare rows in its embeddings."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.harness import save_tiny_model

END_OF_TEXT_ID = 256
BASE_SIZE = 257


def save_base_model(folder, architecture="llama", **changes):
    save_tiny_model(folder, architecture, vocab_size=BASE_SIZE, eos_token_id=END_OF_TEXT_ID, **changes)
    (folder / "chat_template.jinja").unlink()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|endoftext|>"])
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>").save_pretrained(folder)
    return folder
