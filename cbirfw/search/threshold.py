"""`Search.matches`: a distance threshold estimated from the marks, and all results within it."""

from collections.abc import Callable

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.errors import InputError
from cbirfw.matchers import Matcher, Scorer, TrainingExamples
from cbirfw.scan import compute_placement_distances
from cbirfw.search.alignment import RegionAlignment
from cbirfw.search.context import SearchContext
from cbirfw.search.feedback import FeedbackModel, fit_scorer
from cbirfw.search.results import Ranking
from cbirfw.search.state import SearchState

_FOLD_COUNT, _MAX_EXAMPLES, _SAMPLE_SIZE = 5, 400, 256
_THRESHOLD_GRID = np.linspace(0, 1.2, 121)  # in units of normalised similarity
_PRIOR_MEAN, _PRIOR_STD = 0.45, 0.07  # of the Gaussian prior on the threshold
_LOGISTIC_SLOPE = 12  # the log-odds of relevance per unit of normalised similarity
_LABEL_NOISE = 0.025  # the assumed fraction of wrong marks
_INITIAL_DEPTH = 256


def find_matches(context: SearchContext, state: SearchState, unmarked: bool) -> Ranking:
    """Return the results within the threshold. Pending marks count too, and seen images are not hidden."""
    if not any(mark.relevant for mark in state.marks):
        raise InputError("matches are learnt from marks, so mark at least one image as relevant")
    state = state.copy_with(waiting=False, hide=tuple(name for name in state.hide if name != "seen"))
    model = context.get_feedback_model(state.marks)
    threshold = estimate_distance_threshold(context.query.alignment, context.method.matcher, model)
    relevant_rows = context.resolver.find_rows(mark for mark in state.marks if mark.relevant)
    irrelevant_rows = context.resolver.find_rows(mark for mark in state.marks if not mark.relevant)
    row_filter = context.build_filter(state, unmarked)
    required_rows = [
        row
        for row in set(relevant_rows).difference(row_filter.excluded_rows)
        if row_filter.allowed_mask is None or row_filter.allowed_mask[row]
    ]
    depth = _INITIAL_DEPTH
    while (rows := (ranking := context.get_ranking(state, depth, unmarked)).rows).size:
        if (is_match := ranking.verified) is None:  # Geometric verification replaces the threshold.
            is_match = context.ranker.compute_matcher_distances(model, rows) <= threshold
        if len(rows) < depth or (not is_match[-1] and np.isin(required_rows, rows).all()):
            is_selected = (is_match | np.isin(rows, relevant_rows)) & ~np.isin(rows, irrelevant_rows)
            matches = ranking.take(np.flatnonzero(is_selected).tolist())
            return matches.override_boxes(context.query.get_user_boxes(state.marks))
        depth *= 4
    return ranking


def estimate_distance_threshold(alignment: RegionAlignment, matcher: Matcher, model: FeedbackModel) -> float:
    """Return the distance at which an image is equally likely to be relevant and irrelevant.

    A scorer is biased towards its training examples, so the marks are scored by cross-validation. To make
    the folds comparable, distances become a *normalised similarity*: 0 at the upper quartile of the sampled
    images' distances, and 1 at the median of the relevant examples'.
    """
    sample = alignment.reader.take_rows(alignment.reader.sample_rows[:_SAMPLE_SIZE])

    def compute_scale(scorer: Scorer, examples: TrainingExamples) -> tuple[float, float]:
        """Return the distances at which the normalised similarity is 0 and 1."""
        distances = compute_placement_distances(scorer, sample, alignment.slot_mapping.placements)
        far = np.quantile(distances.min(axis=1), 0.75)
        relevant = examples.marked.relevant if len(examples.marked.relevant) else examples.query
        near = np.median(scorer(relevant.features))
        irrelevant_median = (
            np.median(scorer(examples.irrelevant.features)) if len(examples.irrelevant) else far
        )
        if far < (near + irrelevant_median) / 2:  # Most of the collection is relevant.
            far = irrelevant_median
        return float(max(far, near)), float(near)

    with matcher.wrap_errors():
        examples = model.examples.subsample(_MAX_EXAMPLES)
        threshold = _fit_logistic_midpoint(*_cross_validate_marks(matcher, examples, compute_scale))
        far, near = compute_scale(model.scorer, model.examples)
    return far + threshold * (near - far)


def _cross_validate_marks(
    matcher: Matcher,
    examples: TrainingExamples,
    compute_scale: Callable[[Scorer, TrainingExamples], tuple[float, float]],
) -> tuple[Array, Array]:
    """Return each mark's out-of-fold normalised similarity, and whether it is relevant; both are (marks,)."""
    mark_indices = examples.query_count + np.argsort(examples.marked.grades, kind="stable")
    similarities = np.zeros(len(examples))
    for fold in range(min(_FOLD_COUNT, len(mark_indices))):
        is_held_out = np.isin(np.arange(len(examples)), mark_indices[fold::_FOLD_COUNT])
        scorer = fit_scorer(matcher, training_examples := examples.select(~is_held_out))
        far, near = compute_scale(scorer, training_examples)
        similarities[is_held_out] = (far - scorer(examples.features[is_held_out])) / (far - near or 1)
    return similarities[mark_indices], examples.grades[mark_indices] > 0


def _fit_logistic_midpoint(similarities: Array, is_relevant: Array) -> float:
    """Return the posterior mean of the midpoint of a logistic curve with a fixed slope."""
    margins = (similarities - _THRESHOLD_GRID[:, None]) * np.where(is_relevant, 1, -1)
    likelihoods = 0.5 + (0.5 - _LABEL_NOISE) * np.tanh(_LOGISTIC_SLOPE * margins / 2)
    log_posterior = np.log(likelihoods).sum(axis=1) - ((_THRESHOLD_GRID - _PRIOR_MEAN) / _PRIOR_STD) ** 2 / 2
    return float(np.average(_THRESHOLD_GRID, weights=np.exp(log_posterior - log_posterior.max())))
