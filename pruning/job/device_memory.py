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
_MOST_BYTES_PER_TRAINED_WEIGHT = 34  # with the masks and curvatures of gradual pruning, and with rounding


@dataclass(frozen=True)
class Footprint:
    """What a model takes on a device."""

    model_bytes: int
    weights: list[Weight]  # that are refitted or rounded
    activations: Activations
    outputs: int  # numbers, for one example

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
    calibration_bytes = max(working_bytes, largest_gram) + 2 * largest_gram + working_bytes
    beside_bytes = max(model.refit_bytes, calibration_bytes + rows * model.row_bytes)

    usable_bytes = _USABLE * device_bytes if device_bytes else float("inf")
    resident = int(min(max((usable_bytes - beside_bytes) / model.model_bytes, 0), 2))
    # A model that is timed is whole on the device in any case.
    held_bytes = resident * model.model_bytes + (2 - resident) * working_bytes
    peak_bytes = max(held_bytes + beside_bytes, model.model_bytes + rows * model.row_bytes)

    pass_bytes = 2 * trained_rows * model.row_bytes
    free_bytes = usable_bytes - held_bytes - pass_bytes if device_bytes else host_training_bytes(model.model_bytes)
    whole_bytes = TRAINING_BYTES_PER_WEIGHT * model.trained_weights
    training_bytes = int(max(min(0.6 * free_bytes, 2 * whole_bytes), working_bytes))
    activation_bytes = int(max(0.25 * free_bytes, working_bytes))
    if trained_rows:
        weights = min(model.trained_weights, training_bytes / TRAINING_BYTES_PER_WEIGHT)
        saved_bytes = min(activation_bytes, 2 * trained_rows * model.activations.total_bytes)
        training_peak = held_bytes + pass_bytes + _MOST_BYTES_PER_TRAINED_WEIGHT * weights + saved_bytes
        peak_bytes = max(peak_bytes, int(min(training_peak, max(usable_bytes, peak_bytes))))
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
