"""The part of the plan that shares out a device's memory. docs/devices.md explains it."""

from dataclasses import dataclass, replace

from evoprune.pruning.compression.calibration import gram_bytes
from evoprune.pruning.models.inspection import Activations
from evoprune.pruning.models.weights import Weight
from evoprune.pruning.runtime.plan import TRAINING_BYTES_PER_WEIGHT, Plan

_USABLE = 0.85  # of a device. The rest is for CUDA itself, and for the gaps between tensors.
_WORKING_SHARE = 0.2  # of the model's bytes: for statistics, for what a backward pass saves, and for a batch
# A small model's batches may take this share of the device, since they would not keep it busy otherwise.
_LEAST_BATCH_SHARE = 1 / 256
# How many are alive at once, with some margin over what benchmarks/devices measures: copies of a pass's widest
# activation, of the outputs in fp32 while they are scored, and of one weight and its Gram matrix in a refit.
_ACTIVATION_COPIES, _OUTPUT_COPIES, _WEIGHT_COPIES, _GRAM_COPIES = 6, 8, 16, 6
_WEIGHTS_SHARE = 0.65  # of the memory that training has. The rest is for what its backward passes save.
# Beside TRAINING_BYTES_PER_WEIGHT: for autocast's copy and other temporaries, and for gradual masks and grids.
_TEMPORARY_BYTES_PER_WEIGHT, _CONSTRAINT_BYTES_PER_WEIGHT = 4, 13


@dataclass(frozen=True)
class Footprint:
    """What a model takes on a device."""

    model_bytes: int
    weights: list[Weight]  # that are refitted or rounded
    activations: Activations
    outputs: int  # numbers, for one example
    is_constrained: bool  # whether training prunes gradually or rounds

    @property
    def working_bytes(self) -> int:
        return int(_WORKING_SHARE * self.model_bytes)

    @property
    def row_bytes(self) -> int:
        """In a pass without gradients."""
        return _ACTIVATION_COPIES * self.activations.widest_bytes + _OUTPUT_COPIES * 4 * self.outputs

    @property
    def refit_bytes(self) -> int:
        return max(_WEIGHT_COPIES * 4 * each.size + _GRAM_COPIES * gram_bytes(each) for each in self.weights)

    @property
    def bytes_per_trained_weight(self) -> int:
        constraint_bytes = _CONSTRAINT_BYTES_PER_WEIGHT if self.is_constrained else 0
        return TRAINING_BYTES_PER_WEIGHT + _TEMPORARY_BYTES_PER_WEIGHT + constraint_bytes

    @property
    def trained_weights(self) -> int:
        return sum(each.size for each in self.weights)


def host_training_bytes(model_bytes: int) -> int:
    """Also for a device whose memory is not known."""
    return int(2.5 * model_bytes + 5e8)


def fitted_to_device(plan: Plan, model: Footprint, device_bytes: int, trained_rows: int) -> Plan:
    """`trained_rows` is the batch size of training, or 0 if there is none."""
    working_bytes = model.working_bytes
    most_rows = max(1, int(max(working_bytes, _LEAST_BATCH_SHARE * device_bytes) / model.row_bytes))
    rows = min(most_rows, max(plan.batch_size, plan.gradient_batch_size, plan.latency_batch_size))
    largest_gram = max(map(gram_bytes, model.weights))
    calibration_bytes = max(working_bytes, largest_gram) + 3 * largest_gram + working_bytes
    beside_bytes = max(model.refit_bytes, calibration_bytes + rows * model.row_bytes)

    usable_bytes = _USABLE * device_bytes if device_bytes else float("inf")
    resident = int(min(max((usable_bytes - beside_bytes) / model.model_bytes, 0), 2))
    held_bytes = resident * model.model_bytes + (2 - resident) * working_bytes
    peak_bytes = held_bytes + beside_bytes

    pass_bytes = 2 * trained_rows * model.row_bytes
    free_bytes = usable_bytes - held_bytes - pass_bytes if device_bytes else host_training_bytes(model.model_bytes)
    # Blocks are sized for plain training, so those that need more must be smaller.
    room_bytes = _WEIGHTS_SHARE * free_bytes * TRAINING_BYTES_PER_WEIGHT / model.bytes_per_trained_weight
    training_bytes = int(max(room_bytes, working_bytes))
    activation_bytes = int(max((1 - _WEIGHTS_SHARE) * free_bytes, working_bytes))
    if trained_rows:
        at_once = max(training_bytes / TRAINING_BYTES_PER_WEIGHT, *(each.size for each in model.weights))
        weights_bytes = model.bytes_per_trained_weight * min(model.trained_weights, at_once)
        saved_bytes = min(activation_bytes, 2 * trained_rows * model.activations.total_bytes)
        trained_peak_bytes = int(held_bytes + pass_bytes + weights_bytes + saved_bytes)
        if device_bytes:  # A batch that does not fit is run in parts.
            trained_peak_bytes = min(trained_peak_bytes, device_bytes)
        peak_bytes = max(peak_bytes, trained_peak_bytes)
    return replace(
        plan,
        most_rows=most_rows,
        batch_size=min(plan.batch_size, most_rows),
        resident_models=resident,
        keeps_half_precision=True,
        offload_window_bytes=working_bytes // 4,
        statistics_bytes=working_bytes,
        calibration_activation_bytes=working_bytes,
        training_bytes=training_bytes,
        training_activation_bytes=activation_bytes,
        statistics_cache_bytes=0,  # Those would stay on the device.
        expected_peak_bytes=peak_bytes,
    )
