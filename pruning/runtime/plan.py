"""The plan: how much work and memory each stage of a job gets. `job/planning.py` chooses it, and the report shows it.

Stages read these numbers and never ask what kind of model or machine they came from.
"""

from dataclasses import dataclass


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
    channels_last: bool  # in all passes but those on held-out data and on the delivered files

    # Refitting. The limits are on the multiply-adds of one step of ADMM on one layer.
    method: str
    search_refit_macs: float  # The search refits the layers below this, and only masks the others.
    final_admm_macs: float  # Above this, a checkpoint's layers get SparseGPT.
    admm_steps: int
    admm_first_penalty: float
    admm_bfloat16_macs: float  # From this size on, a layer's products are in bfloat16 where the hardware has it.
    fisher_in_bfloat16: bool  # whether a bfloat16 model keeps its precision for the sensitivities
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

    # Memory, in bytes for each process
    tensor_cache_bytes: int
    statistics_cache_bytes: int
    probe_cache_bytes: int  # this and the next: of the dense model's outputs
    teacher_cache_bytes: int
    recovery_cache_bytes: int  # of its outputs and hidden states
    trim_heap_every: int  # batches; 0 for never

    @property
    def calibrates(self) -> bool:
        return self.method != "magnitude"
