"""Fine-tune a language model with a hand-written loop on the bare DeepSpeed engine.

    python train.py                                   the quick start, on one device
    python train.py recipe.yaml --learning_rate 1e-4  flags override the recipe; --help lists them
    deepspeed --num_gpus 8 train.py recipe.yaml       one node
    deepspeed --hostfile hostfile train.py recipe.yaml
    bash launch.sh start recipe.yaml                  the same, restarted after a crash
    srun python train.py recipe.yaml                  under Slurm, with one task for each GPU; mpirun works too

The same command resumes a run that was stopped, on any number of GPUs. --start_over begins it again at step 1.

--fast_paths false runs the model's own layers and DeepSpeed's own optimizer step; sequences are still packed.
--reference_mode replaces nothing at all, so that hooks, `safe_get_full_grad` and freezing mid-run work.

Read this file first, then model_setup.py, data.py and checkpoint.py. examples/edits/ shows how to change them.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from torch import Tensor

import checkpoint
import data
import model_setup
from zeroloop import config
from zeroloop.config.ds_config import DsConfig, zero_stage
from zeroloop.config.project import has_fast_package
from zeroloop.dataset.collation import Batch
from zeroloop.dataset.report import preview_rows
from zeroloop.dataset.store import TokenizedDataset
from zeroloop.distributed.context import DistContext
from zeroloop.distributed.schedulers import adopt_scheduler_variables
from zeroloop.ds_internals import startup
from zeroloop.ds_internals.freezing import hold_frozen_parameters
from zeroloop.ds_internals.muon import connect_muon
from zeroloop.memory.device import configure_allocator, drop_offload_if_memory_is_unified
from zeroloop.memory.optimizer_groups import split_large_groups
from zeroloop.memory.planning import MicroBatchPlan, plan_micro_batches
from zeroloop.memory.trial import try_heaviest_micro_batch
from zeroloop.model import checks
from zeroloop.model.device import choose_common_precision
from zeroloop.model.head import is_top_prediction
from zeroloop.model.hub_upload import upload_final
from zeroloop.model.log_prob_model import LogProbModel, LogProbOutput
from zeroloop.model.optimizers import for_flat_shards
from zeroloop.model.row_losses import write_losses
from zeroloop.model.sample_answers import show_answers
from zeroloop.run.evaluations import datasets_by_name
from zeroloop.run.expert_quantization import choose_quantize_experts
from zeroloop.run.lifecycle import Lifecycle, exit_ranks_on_user_error, restore_saved_recipe
from zeroloop.run.opening import check_before_loading, open_run
from zeroloop.run.released_adapters import keeps_peft_lora_targets
from zeroloop.run.summary import print_summary
from zeroloop.run.training_run import TrainingRun

ROOT = Path(__file__).resolve().parent


@dataclass
class Settings(config.Settings):
    """Add your own here. Each becomes a flag and a recipe key:

    smoothing: float = config.setting(0.0, "What it does.", defines_run=True)
    """


def main(arguments: Sequence[str] | None = None) -> None:
    adopt_scheduler_variables()  # under srun or mpirun, this sets RANK and its like
    with exit_ranks_on_user_error():
        restore_saved_recipe(arguments)  # only if they name a run's own recipe.yaml, and that is damaged
        settings = config.read_settings(Settings, arguments, quick_start=ROOT / "recipes" / "quickstart.yaml")
        if settings.preview or settings.preview_file or settings.loss_of:
            run_without_training(settings)
            return
        dist = DistContext.from_environment(settings.ddp_timeout)  # rank and world size, as the launcher set them
        # Lifecycle keeps status.json up to date, and makes all ranks exit together if one meets an error.
        with Lifecycle(settings, ROOT, dist) as lifecycle:
            init_distributed(dist)
            lifecycle.watch_for_stops()
            train(settings, dist, lifecycle)
    if settings.push_to_hub and lifecycle.finished and not lifecycle.trial and dist.rank == 0:
        with config.exit_on_user_error():  # the other ranks have left, so none has to wait for a slow upload
            upload_final(settings, lifecycle.folder.path / "final")


def init_distributed(dist: DistContext) -> None:
    """Join the ranks: make the process group that DeepSpeed uses, and a second one for the hosts."""
    store = dist.rendezvous()  # picks this rank's GPU, and meets the other ranks at MASTER_ADDR
    on_gpu = dist.device.type == "cuda"
    backend = "nccl" if on_gpu else "gloo"
    # DeepSpeed could make this group itself, but under plain `python` it would look for MPI.
    torch.distributed.init_process_group(
        backend,
        store=store,
        rank=dist.rank,
        world_size=dist.world_size,
        timeout=dist.timeout,  # ddp_timeout
        # With a device bound, later groups are split off this one, which can fail when it has a single rank.
        device_id=dist.device if on_gpu and dist.world_size > 1 else None,
    )
    dist.create_host_group()  # gloo, for stop flags, errors and metrics, so that sharing them never waits for the GPU

    # `startup` has four small patches to DeepSpeed. docs/deepspeed.md lists every patch.
    startup.skip_shared_memory_op()  # on a CPU, it would spend a minute compiling an optional op
    startup.silence_memory_reports()  # its optimizers would print debugging reports
    startup.broadcast_only_differing_weights()  # it would send the whole model to ranks that have just loaded it
    deepspeed.init_distributed(backend, auto_mpi_discovery=False)  # it adopts the group above
    startup.pass_device_to_barriers(dist.device)  # on a single GPU, NCCL would warn at every barrier


def train(settings: Settings, dist: DistContext, lifecycle: Lifecycle) -> None:
    # `raise_on_all_ranks(f, ...)` returns f(...). If that raises a UserError on any rank, all ranks raise it.
    dist.raise_on_all_ranks(check_before_loading, settings, dist.rank)
    # `local_rank0_first` does the same, but one rank per node goes first, to download and to fill the token cache.
    model_config = dist.local_rank0_first(model_setup.load_config, settings)
    tokenizer = dist.local_rank0_first(model_setup.load_tokenizer, settings)
    settings = settings.with_values(  # a copy, with the values that depend on the model and the machine
        cutoff_len=checks.choose_cutoff_len(settings, model_config, tokenizer),
        precision=choose_common_precision(settings.precision, dist),
        fast_paths=settings.fast_paths and not settings.reference_mode and has_fast_package(),
        peft_lora_targets=keeps_peft_lora_targets(settings, dist),  # a run that 0.1.0 began keeps its adapters
        quantize_experts=choose_quantize_experts(settings, model_config, dist),
    )
    train_dataset, eval_dataset = dist.local_rank0_first(data.load, settings, tokenizer)

    # This locks output_dir, and refuses it if it holds a different run. `run.schedule` has the batch size and steps.
    run = open_run(lifecycle, settings, train_dataset, eval_dataset)
    if run.finished:
        return

    configure_allocator(dist.device, run.memory_budget, settings)
    ds_config_file = model_setup.choose_ds_config_file(settings, model_config, train_dataset, dist, run.memory_budget)
    ds_config = model_setup.build_ds_config(ds_config_file, settings)
    drop_offload_if_memory_is_unified(ds_config, dist)  # as on a DGX Spark
    hf_model = dist.raise_on_all_ranks(model_setup.build_model, settings, model_config, ds_config, dist.device)
    optimizer = for_flat_shards(model_setup.build_optimizer(hf_model, settings))  # refuses one that ZeRO would break
    checks.check_token_ids(hf_model.config, train_dataset, eval_dataset)
    checks.check_trainable(hf_model, train_dataset.stop_ids)

    # Called with a micro-batch, it returns the targets' log-probabilities. It adds sequence packing and a chunked head.
    model = LogProbModel(hf_model, settings, dist, sharded=zero_stage(ds_config) == 3)
    has_images = train_dataset.has_images or bool(eval_dataset and eval_dataset.has_images)
    engine = build_engine(model, optimizer, ds_config, settings, has_images, run.schedule.total_tokens)

    # Choose the micro-batch size, the layers to recompute and whether CUDA graphs fit, from the memory that is free.
    batch_size = run.schedule.global_batch_size
    plan_for = partial(plan_micro_batches, model, settings, ds_config, train_dataset, eval_dataset, batch_size)
    plan = plan_for(run.memory_budget)
    model.apply_plan(plan.memory)
    print_summary(model, plan, settings, run.schedule, train_dataset, eval_dataset)
    if dist.device.type == "cuda" and not settings.reference_mode:
        # If memory is short, take a smaller plan or fail now, and not hours in.
        plan = try_heaviest_micro_batch(engine, train_dataset, plan, plan_for)

    resumed = checkpoint.load(engine, run)  # its manifest, or None for a new run
    start_step = run.start(model, ds_config, plan.max_tokens, resumed)  # writes run.json and opens the log
    if run.evaluates_on_start and eval_dataset:
        evaluate_and_log(engine, eval_dataset, run, plan, start_step)
    if settings.dry_run:
        steps = dry_run_steps(engine, train_dataset, run, plan)
    else:
        steps = data.steps(train_dataset, run, plan, start_step)

    for step, micro_batches, global_target_tokens in run.timed(steps, engine):  # an early stop ends them
        set_learning_rate(optimizer, step, run)
        loss = train_step(engine, step, micro_batches, global_target_tokens, run)
        # Add metrics as keywords. Like the loss they are summed over ranks, so pass this rank's share and not a mean.
        run.log(step, loss, engine, micro_batches)

        actions = run.step_actions(step)  # the same on all ranks, whichever of them saw a signal or the clock
        if actions.evaluate and eval_dataset:
            evaluate_and_log(engine, eval_dataset, run, plan, step)
        if actions.save:
            checkpoint.save(engine, run, step)
        if actions.stop:
            return

    checkpoint.save_final(engine, run, tokenizer)  # the last weights, or the best under load_best_model_at_end
    if settings.show_answers and dist.rank == 0:
        show_answers(settings, run.folder.path, tokenizer, eval_dataset)


def build_engine(
    model: LogProbModel,
    optimizer: torch.optim.Optimizer,
    ds_config: DsConfig,
    settings: Settings,
    has_images: bool,
    total_tokens: int,
) -> DeepSpeedEngine:
    """`deepspeed.initialize`, with the fast paths around it.

    They change only speed and rounding. You can delete both `if settings.fast_paths` blocks, and zeroloop/fast/.
    """
    if settings.fast_paths:
        from zeroloop import fast

        # Replaces the decoder's layers by fused ones, unless you have hooked or edited them. They have hand-written
        # backward passes and, in a run of enough tokens to repay the warm-up, Triton kernels and CUDA graphs.
        # It also replaces the layers' parameters in the optimizer by a few flat ones, of which they become views.
        fast.fuse_layers(model, optimizer, total_tokens)
    if not model.sharded and not settings.reference_mode:
        split_large_groups(optimizer)  # ZeRO 1 and 2 copy a whole group at a time, so this lowers the peak memory

    # ZeRO takes over the optimizer: it makes fp32 master weights, and shards them and Adam's state over the ranks.
    # The engine gets no scheduler and no data loader, since the learning rate and the rows follow from the step.
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ds_config)
    connect_muon(engine, model.flat_views)  # if the optimizer is Muon, it learns where its matrices lie in the shards
    model.finish_setup(has_images)  # checks that packing is exact for this model, and pads the rows if it is not

    if settings.fast_paths:
        fast.speed_up_step(engine, settings)  # replaces DeepSpeed's optimizer step by one that has no host sync
        fast.speed_up_vision_tower(model)  # replaces the slow attention loop and convolution in Qwen's vision tower
    if settings.reference_mode:
        hold_frozen_parameters(engine)  # otherwise Adam's momentum would go on moving a weight that you freeze mid-run
    return engine


def train_step(
    engine: DeepSpeedEngine, step: int, micro_batches: list[Batch], global_target_tokens: int, run: TrainingRun
) -> Tensor:
    """Accumulate gradients over this rank's micro-batches, and update. Returns this rank's share of the step's loss."""
    loss = torch.zeros((), device=run.dist.device)
    for index, batch in enumerate(micro_batches):
        reseed(run.settings.seed, step, run.dist.rank, index)
        if run.settings.reference_mode:  # see managed_gradient_accumulation in model_setup.py
            engine.set_gradient_accumulation_boundary(index == len(micro_batches) - 1)

        # The divisor counts the step's targets on all ranks, so how the rows are split cannot change the loss.
        # `batch.weight` is 1, or 0 for filler: ZeRO needs every rank to run equally many micro-batches.
        micro_loss = batch.weight * summed_loss(engine(batch), batch) / global_target_tokens
        # The step's loss is the sum of all ranks' micro-losses, but DeepSpeed averages gradients over the ranks.
        # Multiplying by the world size turns that mean back into a sum. The loss is fully normalized then, so
        # scale_wrt_gas=False keeps DeepSpeed from dividing it by gradient_accumulation_steps, whatever that is set to.
        engine.backward(micro_loss * run.dist.world_size, scale_wrt_gas=False)
        loss += micro_loss.detach()

    engine.step()  # finishes the reduction, clips, updates and zeroes; it skips the update if a gradient is not finite
    return loss


def summed_loss(output: LogProbOutput, batch: Batch) -> Tensor:
    """The micro-batch's loss, summed over its targets. Safe to edit: it runs outside the CUDA graphs, at every step."""
    # log_probs has an entry for each target. router_loss is 0 for a dense model. For a mixture of experts it is the
    # balancing loss times its coefficient, also summed over the targets.
    return -output.log_probs.sum() + output.router_loss


@torch.no_grad()
def evaluate(
    engine: DeepSpeedEngine, dataset: TokenizedDataset, run: TrainingRun, plan: MicroBatchPlan
) -> dict[str, Tensor]:
    """This rank's share of each metric's mean per target token. `run.log_evaluation` sums the ranks' shares."""
    engine.eval()
    micro_batches, global_target_tokens = data.eval_batches(dataset, run.dist, plan)
    shares: dict[str, Tensor] = {}
    for batch in micro_batches:
        output = engine(batch, map_logits=is_top_prediction(batch.targets) if run.settings.compute_accuracy else None)
        sums = {"loss": summed_loss(output, batch)}  # add a metric, summed over the targets, to log it as eval_NAME
        if run.settings.compute_accuracy:
            sums["accuracy"] = output.mapped.sum()
        for name, value in sums.items():
            shares[name] = shares.get(name, 0) + batch.weight * value / global_target_tokens
    engine.train()
    return shares


def evaluate_and_log(
    engine: DeepSpeedEngine, dataset: TokenizedDataset, run: TrainingRun, plan: MicroBatchPlan, step: int
) -> None:
    """eval_loss is always that of all the held-out rows. It decides the best step and an early stop."""
    shares = evaluate(engine, dataset, run, plan)
    if run.settings.eval_on_each_dataset:
        for dataset_name, rows in datasets_by_name(dataset).items():
            for name, share in evaluate(engine, rows, run, plan).items():
                shares[f"eval_{dataset_name}_{name}"] = share
    run.log_evaluation(step, **shares)


def set_learning_rate(optimizer: torch.optim.Optimizer, step: int, run: TrainingRun) -> None:
    """Steps count from 1. The learning rate depends on the step alone, so a resume has no scheduler to restore."""
    settings = run.settings
    total_steps = run.schedule.total_steps
    steps_done = step - 1
    warmup_steps = settings.warmup_steps or math.ceil(settings.warmup_ratio * total_steps)
    progress = (steps_done - warmup_steps) / max(1, total_steps - warmup_steps)
    if run.scheduler:  # DeepSpeed's own for a config's `scheduler` section, or Transformers' for lr_scheduler_kwargs
        lr_multiplier = run.scheduler.lr_multiplier(step)
    elif steps_done < warmup_steps:
        lr_multiplier = steps_done / warmup_steps
    elif settings.lr_scheduler_type == "cosine":
        lr_multiplier = (1 + math.cos(math.pi * progress)) / 2
    elif settings.lr_scheduler_type == "linear":
        lr_multiplier = 1 - progress
    else:
        lr_multiplier = 1.0
    assert settings.learning_rate is not None
    for group in optimizer.param_groups:
        group["lr"] = lr_multiplier * settings.learning_rate * group.get("lr_scale", 1.0)


def reseed(*key: int) -> None:
    """Make dropout depend on the key alone, so that a resume has no random state to restore."""
    seed = random.Random(str(key)).getrandbits(63)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would visit every kind of device, which is slow
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def dry_run_steps(
    engine: DeepSpeedEngine, dataset: TokenizedDataset, run: TrainingRun, plan: MicroBatchPlan
) -> Iterator[data.Step]:
    """Run the heaviest step, load its checkpoint, and run it again, now with Adam's state allocated."""
    step = next(data.steps(dataset, run, plan, start_step=data.heaviest_step(dataset, run) - 1))
    yield step  # in a dry run, `run.step_actions` asks for a save after this step, and for a stop after the next
    checkpoint.load(engine, run)
    yield step


def run_without_training(settings: Settings) -> None:
    """--preview, --preview_file and --loss_of are modes of this file, so that they run your edited code."""
    model_config = model_setup.load_config(settings)
    tokenizer = model_setup.load_tokenizer(settings)
    settings = settings.with_values(cutoff_len=checks.choose_cutoff_len(settings, model_config, tokenizer))
    train_dataset, eval_dataset = data.load(settings, tokenizer)
    if settings.preview or settings.preview_file:
        preview_rows(train_dataset, tokenizer, settings)
    else:  # for `zeroloop evaluate`
        write_losses(settings, eval_dataset or train_dataset, summed_loss)


if __name__ == "__main__":
    main()
