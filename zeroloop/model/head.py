"""The chunked LM head: from hidden states to the targets' log-probabilities, without ever holding all the logits.

In the shapes, N is the number of targets in the micro-batch, and C the number in one chunk.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from zeroloop.config import UserError

CHUNK_LOGITS = 2**29  # the most logits that the head holds at a time
# `score_in_torch` makes several fp32 copies of a chunk's logits, while a kernel works in place. So without a kernel,
# chunks are this many times smaller.
TORCH_CHUNK_DIVISOR = 8
# A function of the logits runs under autograd, which keeps still more copies, and it may bring a teacher's logits.
MAP_CHUNK_DIVISOR = 16

ScoreKernel = Callable[[Tensor, Tensor, float, float | None, bool], Tensor]  # a replacement for `score_in_torch`
# From a chunk's logits, [C, vocab] in fp32, and its slice of the N targets, to a tensor of shape [C] or [C, ...].
LogitsFn = Callable[[Tensor, slice], Tensor]
AutogradContext: TypeAlias = Any  # torch's FunctionCtx, which declares neither `saved_tensors` nor our attributes


def scale_and_cap(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """From the output layer's result to the model's logits, in fp32."""
    final_logits = logits.float() * scale
    if softcap:
        final_logits = softcap * torch.tanh(final_logits / softcap)
    return final_logits


def score_in_torch(logits: Tensor, targets: Tensor, scale: float, softcap: float | None, write_grad: bool) -> Tensor:
    """From logits [C, vocab] and targets [C] to the targets' log-probabilities, [C] in fp32.

    With `write_grad`, each row of `logits` is overwritten by the gradient of that row's log-probability.
    """
    final_logits = scale_and_cap(logits, scale, softcap)
    log_probs = final_logits.log_softmax(-1)  # [C, vocab]
    target_log_probs = log_probs.gather(1, targets[:, None]).squeeze(1)

    if write_grad:
        # The gradient of log_softmax at the target is one_hot(target) - softmax. It reuses the memory of `log_probs`.
        grad_logits = log_probs.exp_().neg_()
        grad_logits.scatter_add_(1, targets[:, None], torch.ones_like(target_log_probs)[:, None])
        if softcap:
            grad_logits.mul_(scale * (1 - (final_logits / softcap).square()))  # tanh' = 1 - tanh^2
        else:
            grad_logits.mul_(scale)
        logits.copy_(grad_logits)
    return target_log_probs


def is_top_prediction(targets: Tensor) -> LogitsFn:
    """For `map_logits`: whether each of the targets, [N], is the likeliest token."""
    return lambda logits, chunk: logits.argmax(-1) == targets[chunk]


@contextmanager
def recording_inputs(lm_head: nn.Module, batch_shape: torch.Size) -> Iterator[list[Tensor]]:
    """A list that receives the hidden states, [*batch_shape, hidden], on which the model calls its output layer."""
    inputs: list[Tensor] = []

    def record(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args and args[0].shape[:-1] == batch_shape:
            inputs.append(args[0])

    # It comes before ZeRO-3's hook, whose wrapper would release the layer's weight in any backward pass through it.
    with lm_head.register_forward_pre_hook(record, prepend=True):
        yield inputs


class Head(nn.Module):
    """Runs the model's output layer in chunks.

    It is a module because ZeRO-3 gathers a weight for the module whose forward pass reads it.
    """

    def __init__(self, lm_head: nn.Linear, text_config: PreTrainedConfig) -> None:
        super().__init__()
        self.unregistered_lm_head = [lm_head]  # the list keeps its parameters from being registered a second time
        self.chunk_logits = CHUNK_LOGITS
        self.kernel: ScoreKernel | None = None  # `fast.fuse_layers` may set one

        # What the model does to its logits, guessed from the config: Gemma caps them, Cohere multiplies them and
        # Granite divides them. probe.py checks the guess against the model's own forward pass.
        self.softcap: float | None = getattr(text_config, "final_logit_softcapping", None)
        multiplier = getattr(text_config, "logit_scale", None) or 1.0
        divisor = getattr(text_config, "logits_scaling", 1.0)
        self.logit_scale: float = multiplier / divisor

    def forward(
        self, hidden: Tensor, targets: Tensor, map_logits: LogitsFn | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """From hidden states [N, hidden] and targets [N] to log-probabilities, [N] in fp32, and `map_logits`' results.

        Both come from one call, so ZeRO-3 gathers the weight once, however many chunks a rank has.
        """
        (lm_head,) = self.unregistered_lm_head
        weight = lm_head.weight
        bias = lm_head.bias
        # Grad mode is read here, because it is always off inside an autograd function's forward.
        log_probs = ChunkedHead.apply(hidden, weight, bias, targets, self, torch.is_grad_enabled())
        if map_logits is None:
            return log_probs, None

        def map_hidden(hidden_chunk: Tensor, chunk: slice) -> Tensor:
            logits = scale_and_cap(F.linear(hidden_chunk, weight, bias), self.logit_scale, self.softcap)
            return map_logits(logits, chunk)

        return log_probs, self.map_in_chunks(map_hidden, hidden, vocab_size=len(weight))

    def logits(self, hidden: Tensor) -> Tensor:
        """From [C, hidden] to [C, vocab] in fp32. It is for a model that is not sharded, such as a teacher."""
        (lm_head,) = self.unregistered_lm_head
        return scale_and_cap(lm_head(hidden), self.logit_scale, self.softcap)

    def map_whole_logits(self, logits: Tensor, map_logits: LogitsFn | None) -> Tensor | None:
        """`map_logits`' results on the padded path, where the model itself has computed the logits, [N, vocab]."""
        if map_logits is None:
            return None
        return self.map_in_chunks(lambda rows, chunk: map_logits(rows.float(), chunk), logits, logits.shape[1])

    def map_in_chunks(self, function: Callable[[Tensor, slice], Tensor], rows: Tensor, vocab_size: int) -> Tensor:
        """The function's results for all N rows. The backward pass calls it again, so no chunk's logits are saved."""
        chunk_size = max(1, self.chunk_logits // vocab_size // MAP_CHUNK_DIVISOR)
        results = []
        # Without targets, `split` still gives one chunk, so the head's weight has a gradient on every rank.
        for index, chunk_rows in enumerate(rows.split(chunk_size)):
            chunk = slice(index * chunk_size, index * chunk_size + len(chunk_rows))
            result = checkpoint(function, chunk_rows, chunk, use_reentrant=False)
            if result.shape[:1] != chunk_rows.shape[:1]:
                raise UserError(
                    f"map_logits returned the shape {list(result.shape)} for {len(chunk_rows)} targets. "
                    "Return a value for each target, and sum `output.mapped` in the loss."
                )
            results.append(result)
        return torch.cat(results)

    def chunks(self, num_targets: int, vocab_size: int) -> list[slice]:
        chunk_size = self.chunk_logits // vocab_size
        if not self.kernel:
            chunk_size //= TORCH_CHUNK_DIVISOR
        chunk_size = max(1, chunk_size)
        return [slice(start, start + chunk_size) for start in range(0, num_targets, chunk_size)]

    def score(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, write_grad: bool
    ) -> tuple[Tensor, Tensor]:
        """One chunk's log-probabilities [C], and its logits [C, vocab], or with `write_grad` their gradient."""
        logits = F.linear(hidden, weight, bias)
        score_logits = self.kernel or score_in_torch
        log_probs = score_logits(logits, targets, self.logit_scale, self.softcap, write_grad)
        return log_probs, logits


class ChunkedHead(torch.autograd.Function):
    """The output layer and log_softmax, with most of the gradient computed in the forward pass.

    A target's log-probability depends on its own hidden state only. So the forward pass, while it has a chunk's
    logits, also computes d log_prob[i] / d hidden[i]. Whatever the loss is, the backward pass then only multiplies
    each row by d loss / d log_prob[i]. It needs the logits again only if the head itself is trained.

    Below, `grad_logits` is the gradient of the log-probabilities, and not yet of the loss.
    """

    @staticmethod
    def forward(
        ctx: AutogradContext,
        hidden: Tensor,  # [N, hidden]
        weight: Tensor,  # [vocab, hidden]
        bias: Tensor | None,  # [vocab]
        targets: Tensor,  # [N]
        head: Head,
        grad_enabled: bool,
    ) -> Tensor:
        chunks = head.chunks(num_targets=len(hidden), vocab_size=len(weight))
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)  # [N]
        unscaled_grad_hidden = torch.empty_like(hidden)  # [N, hidden]: d log_prob[i] / d hidden[i]
        for chunk in chunks:
            grad_logits = None  # frees the previous chunk's before the next is allocated
            log_probs[chunk], grad_logits = head.score(hidden[chunk], weight, bias, targets[chunk], grad_enabled)
            if grad_enabled:
                torch.mm(grad_logits, weight, out=unscaled_grad_hidden[chunk])

        ctx.save_for_backward(hidden, weight, bias, targets, unscaled_grad_hidden)
        ctx.head = head
        ctx.chunks = chunks
        ctx.head_is_trained = any(ctx.needs_input_grad[1:3])  # the weight or the bias
        # The backward pass starts with the last chunk, so keeping that one saves a matmul.
        ctx.last_grad_logits = grad_logits if chunks and ctx.head_is_trained else None
        return log_probs

    @staticmethod
    def backward(ctx: AutogradContext, grad_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, unscaled_grad_hidden = ctx.saved_tensors
        grad_log_probs = grad_log_probs[:, None]  # [N, 1]
        grad_weight = None
        grad_bias = None
        if ctx.head_is_trained:
            for chunk in reversed(ctx.chunks):
                # After the first iteration this assigns None, which frees the previous chunk's.
                grad_logits = ctx.last_grad_logits  # [C, vocab]
                ctx.last_grad_logits = None
                if grad_logits is None:
                    _, grad_logits = ctx.head.score(hidden[chunk], weight, bias, targets[chunk], write_grad=True)

                # Scaling the hidden states gives the same product as scaling `grad_logits`, which is far larger.
                scaled_hidden = (hidden[chunk] * grad_log_probs[chunk]).to(hidden.dtype)  # [C, hidden]
                if grad_weight is None:
                    grad_weight = grad_logits.T @ scaled_hidden  # [vocab, hidden]
                else:
                    grad_weight.addmm_(grad_logits.T, scaled_hidden)
                if bias is not None:
                    chunk_grad_bias = (grad_log_probs[chunk].T.to(grad_logits.dtype) @ grad_logits).squeeze(0)
                    grad_bias = chunk_grad_bias if grad_bias is None else grad_bias + chunk_grad_bias

        grad_hidden = (unscaled_grad_hidden * grad_log_probs).to(hidden.dtype)
        return grad_hidden, grad_weight, grad_bias, None, None, None
