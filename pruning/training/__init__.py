"""From a recipe to final weights: refitting, distillation and retraining, on one training loop."""
