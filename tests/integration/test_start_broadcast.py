"""At the start of ZeRO 1 and 2, rank 0 sends only the weights that differ between the ranks."""

import torch
from support.runs import Job, patch

import train

CHANGED = "base_model.model.model.norm.weight"


def build_with_one_weight_changed(original, model, *arguments):
    weight = model.model.get_parameter(CHANGED)
    on_rank_0 = weight.detach().clone()
    weight.data[3] += model.dist.rank

    broadcast = torch.distributed.broadcast
    sent = []

    def record_and_broadcast(tensor, *arguments, **options):
        sent.append(tensor.data_ptr())
        return broadcast(tensor, *arguments, **options)

    torch.distributed.broadcast = record_and_broadcast
    engine = original(model, *arguments)
    torch.distributed.broadcast = broadcast

    assert sent == [weight.data_ptr()]
    assert torch.equal(weight, on_rank_0)
    print("checked the broadcast")
    return engine


def test_only_a_weight_that_differs_is_broadcast(tmp_path, models):
    job = Job(tmp_path, models(), ranks=2, max_steps=1, save_nothing=True)
    assert job.run(patch(train, "build_engine", build_with_one_weight_changed)).count("checked the broadcast") == 2
