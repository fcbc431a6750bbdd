"""The plan: how much work and memory each stage of a job gets. `job/planning.py` chooses it, and the report shows it.

Stages read these numbers and never ask what kind of model or machine they came from.
"""

from dataclasses import dataclass

TRAINING_BYTES_PER_WEIGHT = 17  # its value and gradient in fp32, Adam's two averages, and its mask


@dataclass(frozen=True)
class Plan:
    # Data, in rows
    search_share: float  # of `data`; the rest is held out
    max_examples: int
    calibration_rows: int
    statistics_rows: int  # of those, the rows on which layers' inputs are recorded
    probe_rows: int  # on which the search compares candidates
    batch_size: int
    held_out_batch_size: int  # Where activations are quantised, outputs depend on it, so it is the one that is served.
    gradient_batch_size: int
    fisher_batch_size: int
    train_batch_size: int
    most_rows: int  # in one pass outside training, for the sake of the device's memory
    stretch_rows: int  # the fewest windows of running text that a recurrent model reads on end; 0 for all of them
    channels_last: bool  # in all passes but those on held-out data and on the delivered files

    # Refitting. The limits are on the multiply-adds of one step of ADMM on one layer.
    method: str
    search_refit_macs: float  # The search refits the layers below this, and only masks the others.
    final_admm_macs: float  # Above this, a checkpoint's layers get SparseGPT.
    admm_steps: int
    admm_first_penalty: float
    admm_bfloat16_macs: float  # From this size on, a layer's products are in bfloat16 where the hardware has it.
    caches_masks: bool  # whether the search keeps and shares the layers that it only masks
    extra_refit_seconds: float  # about what a checkpoint spends on the layers that the search does not refit

    # Search
    population: int
    generations: int
    survey_size: int  # the most candidates that are scored to fit a surrogate; 0 for none
    first_estimates: tuple[float, float]  # the compression factors at which the search for the budget's end begins
    profiled_shares: tuple[float, ...]  # to which each width is cut alone, for the first guess
    search_in_bfloat16: bool
    finishing_gain: float  # the cost at which a checkpoint spends the budget, over that at which a candidate does

    # Distillation
    distill_steps: int
    distill_rate_scale: float
    distill_momentum: float
    max_temperature: float
    bfloat16_tolerance: float  # the rounding that training accepts, as a share of the divergence that it repairs

    # Progressive narrowing. The counts are for one round at normal effort.
    recovery_rounds: int  # in a pass; 0 where each checkpoint is cut from the dense model and distilled once
    spare_rounds: int  # that a pass may add while its last is still well inside the budget
    finalists: int  # that a round trains briefly, to choose among them
    gain_of_a_pass: float  # in harshness: about how much further five times the work gets
    # By how much a first round lowers the divergence of an even cut. With 0 it goes to the usual harshness, unseen.
    first_round_gain: float
    recovery_steps: int  # that a model of the dense size could afford
    most_recovery_steps: int  # however narrow the model is
    recovery_rate: float  # the peak learning rate, relative to a tensor's typical weight
    mixed_share: float  # of the rows, that are mixed with another in calibration and in their first copy
    later_mixed_share: float  # in the further copies that long training needs

    # Verification
    parent_reach: float  # Checkpoints up to this many times cheaper than the first are pruned from it; 1 for none.
    max_checkpoints: int  # No more are built once one has met the budget.
    rule_margin: float  # The best rule is built as well, unless its divergence is this many times the search's.
    latency_batch_size: int
    latency_threads: int

    # Devices
    calibration_calls: int  # among which the layers are dealt, to be recorded side by side
    most_trainers: int  # devices that may share the rows of one model's batches

    # Memory on each device, in bytes
    resident_models: int  # 2, or 1 with the dense model on the host, or 0 with the pruned one there too
    keeps_half_precision: bool  # in backward passes, where such a model is otherwise widened to fp32
    offload_window_bytes: int  # of the parameters of a model that is on the host
    statistics_bytes: int  # that one pass of calibration gathers
    calibration_activation_bytes: int  # that its backward passes keep there; the rest waits on the host
    training_bytes: int  # for the weights that are trained at once, with their gradients and the optimiser's state
    training_activation_bytes: int
    expected_peak_bytes: int | None  # None on a CPU

    # Memory on the host, in bytes for each process
    tensor_cache_bytes: int
    statistics_cache_bytes: int
    probe_cache_bytes: int  # this and the next: of the dense model's outputs
    teacher_cache_bytes: int
    recovery_cache_bytes: int  # of its outputs and hidden states
    trim_heap_every: int  # batches; 0 for never

    @property
    def calibrates(self) -> bool:
        return self.method != "magnitude"
