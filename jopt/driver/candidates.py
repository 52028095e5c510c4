"""Generate and evaluate the points to which recovery can move."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jopt.driver.progress import ProgressMonitor, find_near_zero_entries
from jopt.driver.verification.result import Identifiability, VerificationResult
from jopt.linalg import dense
from jopt.linalg.numerics import (
    ROUNDING_MARGIN,
    all_finite,
    diagonal,
    get_epsilon,
    max_norm,
    replace_nonpositive,
    select_tree,
)
from jopt.problems.base import Problem, QuadraticModel
from jopt.problems.composite import Composite
from jopt.problems.least_squares import LeastSquares
from jopt.problems.root import Root
from jopt.tracing.sharding import get_varying_axes, mark_varying

# The coordinate search multiplies one entry of x by each of these factors. The negative ones
# continue a valley through infinity, as when a rate changes its sign while its amplitude diverges.
_SCALE_FACTORS = [-1, 0.5, 2, 0.1, 10, -10]
# Then it multiplies the entry's initial value by these.
_RESET_FACTORS = [1, -1, 0.1, 10]
# The search covers at most this many entries.
_MAX_SEARCH_ENTRIES = 8
# An interior Newton step keeps this fraction of each distance to a bound, so that its step limit
# covers the range of float64 concentrations.
_BOUNDARY_MARGIN, _MAX_NEWTON_STEPS = 0.1, 200
# The rows of the candidate steps. The Newton steps follow, then the probes, then the search.
_ZEROED, _CORRECTED, _NEWTON = range(3)


class Candidate(NamedTuple):
    x: Array
    cost: Array  # infinite if there is no such candidate


class Candidates(NamedTuple):
    zeroed: Candidate  # x with its near-zero entries set to zero
    corrected: Candidate  # x without its displacement in the null space
    newton: Candidate
    best: Candidate  # of the Newton steps, the probes and the search
    has_correction: Array  # whether x has such a displacement
    max_rank: Array  # of the Jacobian of a least-squares problem, over all candidates


def _find_negligible_entries(
    problem: Problem, x: Array, x0: Array, max_abs_x: Array, errors: Array
) -> Array:
    """The entries that converge to zero, and the tiny ones that have no correct digit."""
    threshold = get_epsilon(x) ** 0.5
    is_tiny = (jnp.abs(x) <= threshold * max_norm(max_abs_x)) & (errors > 0.1)
    # Toward a singular solution at zero all entries converge slowly, and must be zeroed together.
    is_tiny |= (max_norm(x) <= threshold * max_norm(x0)) & (errors > problem.tol)
    return find_near_zero_entries(problem, x, max_abs_x) | is_tiny & (x != 0)


class _CoordinateSearch(NamedTuple):
    """Points that each rescale one entry of x. Successive points cycle through the entries."""

    x: Array
    x0: Array
    base: Array  # the values of the other entries
    order: Array  # the position of each entry in the cycle
    entry_count: Array

    @staticmethod
    def create(x: Array, x0: Array, identifiability: Identifiability | None) -> "_CoordinateSearch":
        indices, x0 = jnp.arange(x.size, dtype=jnp.int32), jnp.where(x0 == 0, 1, x0)
        if identifiability is None:
            return _CoordinateSearch(x, x0, x, indices, jnp.int32(min(x.size, _MAX_SEARCH_ENTRIES)))
        _, is_free, is_linear, weakness = identifiability
        priority = (is_free & ~is_linear) * (1 + weakness)
        is_tied = (priority == priority[:, None]) & (indices < indices[:, None])
        order = jnp.sum((priority > priority[:, None]) | is_tied, axis=1, dtype=jnp.int32)
        count = jnp.minimum(jnp.sum(priority > 0, dtype=jnp.int32), _MAX_SEARCH_ENTRIES)
        # A refit of the linear unknowns from large values that cancel would be inaccurate.
        return _CoordinateSearch(x, x0, jnp.where(is_linear & is_free, 0, x), order, count)

    @property
    def point_count(self) -> Array:
        return self.entry_count * (len(_SCALE_FACTORS) + len(_RESET_FACTORS))

    def get_point(self, index: Array) -> Array:
        count = jnp.maximum(self.entry_count, 1)
        factor_index, position = lax.div(index, count), lax.rem(index, count)
        factors = jnp.asarray(_SCALE_FACTORS + _RESET_FACTORS, self.x.dtype)
        is_reset = (factor_index >= len(_SCALE_FACTORS)) | (self.x == 0)
        target = factors[factor_index] * jnp.where(is_reset, self.x0, self.x)
        return jnp.where(self.order == position, target, self.base)


class _GenericJacobian(NamedTuple):
    """The best-conditioned JᵀJ so far, scaled to a unit diagonal."""

    gram: Array
    log_determinant: Array

    def compute_rank(self) -> Array:
        # Far above the rounding error of JᵀJ, so that the rank is never overestimated.
        return jnp.sum(jnp.linalg.eigvalsh(self.gram) > get_epsilon(self.gram) ** (2 / 3))


def _refit_linear_unknowns(
    problem: LeastSquares,
    point: Array,
    is_free: Array,
    is_refitted: Array,
    generic: _GenericJacobian,
) -> tuple[Candidate, _GenericJacobian]:
    """Variable projection (Golub and Pereyra, 1973): solve for the unknowns `is_refitted`."""

    def iterate(_: Array, carry: tuple[Array, Candidate, _GenericJacobian]) -> Any:
        trial, best, generic = carry
        cost, gradient, gram = QuadraticModel.from_residuals(*problem.columns(trial))[:3]
        scale = is_free * lax.rsqrt(replace_nonpositive(diagonal(gram), jnp.inf))
        gram = gram * scale * scale[:, None]
        gram = jnp.where(jnp.isnan(gram), 0, gram)
        shift = jnp.full_like(scale, ROUNDING_MARGIN * point.size * get_epsilon(point))
        shifted = dense.add_to_diagonal(gram, shift)
        factor = jnp.linalg.cholesky(shifted, symmetrize_input=False)
        new = _GenericJacobian(gram, 2 * jnp.sum(jnp.log(diagonal(factor))))
        rhs = jnp.where(is_refitted, -gradient * scale, 0)
        step = dense.solve_scaled(dense.mask_matrix(shifted, ~is_refitted), rhs)[0] * scale
        return (
            problem.move(trial, step),
            select_tree(cost < best.cost, Candidate(trial, cost), best),
            select_tree(new.log_determinant > generic.log_determinant, new, generic),
        )

    initial = point, Candidate(point, jnp.asarray(jnp.inf, point.dtype)), generic
    return lax.fori_loop(0, 2, iterate, mark_varying(initial, get_varying_axes(point)))[1:]


def evaluate_candidates(
    problem: Problem,
    x: Array,
    x0: Array,
    monitor: ProgressMonitor,
    verification: VerificationResult,
) -> Candidates:
    """Evaluate, one after another, the candidates that `verification` calls for."""
    newton, identifiability = verification.newton, verification.identifiability
    has_passed, needs_probes = verification.optimality <= problem.tol, verification.needs_probes
    is_negligible = _find_negligible_entries(
        problem, x, x0, monitor.max_abs_x, verification.entry_errors
    )
    has_zeroed = jnp.any(is_negligible)
    correction = jnp.zeros_like(x) if newton is None else newton.null_space_correction
    has_correction = jnp.any(correction != 0)
    steps = jnp.stack([-x * is_negligible, correction])
    lengths, search = verification.probe_lengths, None
    if newton is None:
        count = jnp.where(has_passed, needs_probes * (len(steps) + lengths.size), has_zeroed)
    else:
        steps = jnp.concatenate([steps, newton.steps])
        count = (needs_probes | ~has_passed | has_correction) * len(steps)
        count += jnp.where(has_passed, needs_probes, ~monitor.is_periodic) * lengths.size
        search = _CoordinateSearch.create(x, x0, identifiability) if problem.is_small else None
    # A fit that is far from converged may be in a valley that has no minimum.
    is_far = (identifiability is not None) & ~(verification.optimality < 1)
    needs_search = (verification.is_degenerate | is_far) & (count > 0)
    needs_search &= has_passed | monitor.is_search_promising

    def evaluate(index: Array, generic: Any) -> tuple[Candidate, Any]:
        probe = lengths[index - len(steps)] * verification.probe_direction
        step = jnp.where(index < len(steps), steps[index], probe)
        point = problem.move(x, step)
        if isinstance(problem, Composite):  # whose value omits the penalty
            probed = Candidate(*problem.evaluate_probe(x, step))
            moved = Candidate(point, problem.value(point))
            return select_tree(index < len(steps), moved, probed), None
        if search is not None:
            search_point = problem.project(search.get_point(index - count))
            point = jnp.where(index < count, point, search_point)
        if generic is None:
            return Candidate(point, problem.compute_cost(problem.value(point))), None
        assert identifiability is not None and isinstance(problem, LeastSquares)
        is_refitted = identifiability.is_linear & (index >= _NEWTON)
        return _refit_linear_unknowns(problem, point, identifiability.is_free, is_refitted, generic)

    def store_next(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, generic, zeroed, corrected, undamped, best = carry
        new, generic = evaluate(index, generic)
        return (
            index + 1,
            generic,
            select_tree((index == _ZEROED) & has_zeroed, new, zeroed),
            select_tree((index == _CORRECTED) & has_correction, new, corrected),
            undamped if newton is None else select_tree(index == _NEWTON, new, undamped),
            select_tree((index >= _NEWTON) & (new.cost < best.cost), new, best),
        )

    infinity, generic = jnp.asarray(jnp.inf, x.dtype), None
    if identifiability is not None and search is not None:
        generic = _GenericJacobian(jnp.zeros(2 * x.shape, x.dtype), -infinity)
    count = count.astype(jnp.int32)
    total = count if search is None else count + needs_search * search.point_count
    initial: tuple[Any, ...] = jnp.int32(0), generic, *[Candidate(x, infinity)] * 4
    _, generic, zeroed, corrected, undamped, best = lax.while_loop(
        lambda carry: carry[0] < total, store_next, mark_varying(initial, get_varying_axes(x))
    )
    rank = jnp.int32(0) if generic is None else generic.compute_rank()
    return Candidates(zeroed, corrected, undamped, best, has_correction, rank)


def run_interior_newton(problem: Root, x0: Array, is_enabled: Array) -> tuple[Array, Array]:
    """Undamped Newton steps that stay inside the bounds: the last point, and whether it is a root.

    They do not depend on the scales of the equations, whereas ‖F‖ ignores the small ones.
    """

    def is_unfinished(carry: tuple[Array, Array, Array]) -> Array:
        step_count, _, optimality = carry
        return is_enabled & (step_count < _MAX_NEWTON_STEPS) & (optimality > problem.tol)

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step_count, x, _ = carry
        value, columns = problem.columns(x)
        optimality = problem.compute_optimality(value, problem.compute_term_sizes(x, columns))
        units = replace_nonpositive(jnp.abs(x), 1)
        target = x + units * dense.solve_square(columns.T * units, -value)
        inside = problem.project(target)
        inside += jnp.where(inside == target, 0, _BOUNDARY_MARGIN * (x - inside))
        is_kept = (optimality <= problem.tol) | ~all_finite(inside)
        return step_count + 1, jnp.where(is_kept, x, inside), optimality

    initial = jnp.int32(0), x0, jnp.asarray(jnp.inf, x0.dtype)
    _, x, optimality = lax.while_loop(
        is_unfinished, step, mark_varying(initial, get_varying_axes(x0))
    )
    return x, optimality <= problem.tol
