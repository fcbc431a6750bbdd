"""Negatively Correlated Search (Tang, Yang and Yao, IEEE JSAC 2016), as an optimiser that only asks and is told."""

from collections.abc import Callable, Sequence

import numpy as np

from evoprune.pruning.runtime.snapshots import NcsState
from evoprune.pruning.tasks.scores import Array

Mutation = Callable[[Array, float, np.random.Generator], Array]
_STEP_FACTOR, _LAMBDA_SPREAD = 0.99, 0.1  # the paper's r, and the first spread of its lambda
_WORST = 1e30


def gaussian(point: Array, step: float, random: np.random.Generator) -> Array:
    return point + step * random.standard_normal(len(point))


def bhattacharyya(point: Array, step: float, others: Array, steps: Array) -> Array:
    """Distances from one isotropic Gaussian to each of several."""
    variance = (step**2 + steps**2) / 2
    return ((others - point) ** 2).sum(1) / (8 * variance) + len(point) / 2 * np.log(variance / (step * steps))


def _share(child: float, parent: float) -> float:
    return child / (child + parent) if child + parent > 0 else 0.5


class Ncs:
    """Minimises. Each member is a point with a Gaussian step, and is drawn away from the others' Gaussians.

    Random numbers depend only on (seed, generation, member), so the state holds no random stream.
    `tolerance` bounds diversity: a child is refused if it is worse than its parent and more than that above the best,
    and so is one above `ceiling`. With a tolerance, a child that is the best so far is always accepted.
    """

    def __init__(
        self,
        points: Array,  # [members, dimensions]
        fitness: Sequence[float],
        step_size: float,
        generations: int,
        seed: int,
        mutate: Mutation = gaussian,
        tolerance: float = np.inf,
        ceiling: float = np.inf,
    ) -> None:
        self.points = np.array(points, dtype=np.float64)
        self.fitness = _finite(fitness)
        self.steps = np.full(len(points), step_size, dtype=np.float64)
        self.successes = np.zeros(len(points), dtype=np.int64)
        self.generation = 0
        self.best_fitness = float(self.fitness.min())
        self.best_point = self.points[self.fitness.argmin()].copy()
        self.generations = generations
        self._seed, self._mutate, self._tolerance, self._ceiling = seed, mutate, tolerance, ceiling

    def state(self) -> NcsState:
        return NcsState(
            generation=self.generation,
            points=self.points.tolist(),
            fitness=self.fitness.tolist(),
            steps=self.steps.tolist(),
            successes=self.successes.tolist(),
            best_point=self.best_point.tolist(),
            best_fitness=self.best_fitness,
        )

    def restore(self, state: NcsState) -> None:
        self.generation, self.best_fitness = state.generation, state.best_fitness
        self.points, self.best_point = np.array(state.points), np.array(state.best_point)
        self.fitness, self.steps = np.array(state.fitness), np.array(state.steps)
        self.successes = np.array(state.successes)

    def ask(self) -> Array:
        """One child per member. Asking again before `tell` gives the same ones."""
        members = range(len(self.points))
        return np.stack([self._mutate(self.points[i].copy(), self.steps[i], self._random(i, 0)) for i in members])

    def tell(self, children: Array, fitness: Sequence[float]) -> None:
        scores = _finite(fitness)
        if scores.min() < self.best_fitness:
            self.best_fitness, self.best_point = float(scores.min()), children[scores.argmin()].copy()
        accepted = np.array([self._accepts(i, children[i], scores[i]) for i in range(len(children))])
        self.points[accepted], self.fitness[accepted] = children[accepted], scores[accepted]
        self.successes += accepted
        self.generation += 1
        epoch = len(self.points)
        if self.generation % epoch == 0:  # the one-fifth rule: a step grows if more than a fifth of them succeeded
            self.steps *= _STEP_FACTOR ** -np.sign(5 * self.successes - epoch).astype(np.float64)
            self.successes[:] = 0

    def restart_stragglers(self, margin: float) -> None:
        """Move the members that are more than `margin` above the best to the best point."""
        behind = self.fitness > self.best_fitness + margin
        self.points[behind], self.fitness[behind] = self.best_point, self.best_fitness

    def _accepts(self, member: int, child: Array, fitness: float) -> bool:
        parent = self.fitness[member]
        if fitness > self._ceiling or fitness > max(parent, self.best_fitness + self._tolerance):
            return False
        if len(self.points) == 1 or (np.isfinite(self._tolerance) and fitness <= self.best_fitness):
            return bool(fitness < parent)
        others = np.arange(len(self.points)) != member
        near_child, near_parent = (
            max(0.0, float(bhattacharyya(point, self.steps[member], self.points[others], self.steps[others]).min()))
            for point in (child, self.points[member])
        )
        spread = _LAMBDA_SPREAD * max(0.0, 1 - self.generation / max(self.generations, 1))
        weight = self._random(member, 1).normal(1, spread)
        # The child wins if its share of their distance from the others outweighs its share of their shortfall.
        shortfall = _share(fitness - self.best_fitness, parent - self.best_fitness)
        return weight * _share(near_child, near_parent) > shortfall

    def _random(self, member: int, stream: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, self.generation, member, stream + 2])


def _finite(fitness: Sequence[float]) -> Array:
    return np.nan_to_num(np.array(fitness, dtype=np.float64), nan=_WORST, posinf=_WORST)
