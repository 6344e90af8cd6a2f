import torch
from support.harness import byte_tokenizer
from transformers import TextStreamer

from zeroloop.model.generation import AnswerDecoder


def test_a_streamed_answer_keeps_its_lines_and_the_added_tokens_but_not_the_markers(capsys):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<yes>"], special_tokens=True)
    decoder = AnswerDecoder(tokenizer, ["<yes>", "<|im_end|>"], stop_ids=[tokenizer.eos_token_id])
    streamer = TextStreamer(decoder)
    for token_id in tokenizer.encode("<|im_start|>one\n\ntwo <yes>\n<|im_end|>"):
        streamer.put(torch.tensor([token_id]))
    streamer.end()
    assert capsys.readouterr().out == "one\n\ntwo <yes>\n\n"
