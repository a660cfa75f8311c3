"""Kernel ridge regression, its leave-one-out (LOO) likelihood and gradient, and a float32 scorer for it.

Equation numbers are those of Rasmussen and Williams (2006), "Gaussian processes for machine learning".
"""

import numpy as np

from cbirfw.core.arrays import Array
from cbirfw.matchers.scorer import ApproximateScorer, Quadratic

_MAX_KERNEL_SIZE = 2**21  # Kernel values in memory at once.
_ERROR_FLOOR = 0.02  # Added to the mean squared LOO error, so that the gradient vanishes for a good fit.


def compute_log_rbf_kernel(points: Array, others: Array) -> Array:
    """Return the (n, m) negated squared distances between (n, dims) `points` and (m, dims) `others`."""
    exponents = points @ others.T
    exponents *= 2
    exponents -= np.vecdot(points, points)[:, None]
    exponents -= np.vecdot(others, others)
    return np.asarray(np.minimum(exponents, 0, out=exponents))


class KernelRidge:
    """RBF kernel ridge regression from (n, dims) `points` to (n,) `targets` (Eq. 2.27)."""

    def __init__(self, points: Array, targets: Array, ridge: float) -> None:
        self.training_points = points
        self.kernel: Array = np.exp(compute_log_rbf_kernel(points, points))
        """The (n, n) kernel matrix of the training points."""
        self.dual_coefficients: Array = np.linalg.solve(self.kernel + ridge * np.eye(len(points)), targets)
        self.max_prediction = float(
            np.sqrt(np.maximum(self.dual_coefficients @ (targets - ridge * self.dual_coefficients), 0))
        )
        """An upper bound on all predictions: the function's RKHS norm, by the Cauchy-Schwarz inequality."""

    def __getstate__(self) -> dict[str, object]:
        """Omit the kernel matrix when pickling for a worker."""
        return {name: value for name, value in vars(self).items() if name != "kernel"}

    def compute_kernel(self, points: Array) -> Array:
        """Return the (m, n) kernel values between (m, dims) `points` and the training points.

        BLAS rounding depends on a row's index in the batch. Casting the float64 product to float32 hides
        that, so copies of an image tie.
        """
        exponents = compute_log_rbf_kernel(points, self.training_points).astype(np.float32)
        return np.asarray(np.exp(exponents, out=exponents))

    def __call__(self, points: Array) -> Array:
        coefficients = self.dual_coefficients.astype(np.float32)
        batches = np.array_split(points, 1 + len(points) * len(coefficients) // _MAX_KERNEL_SIZE)
        return np.concatenate(
            [np.einsum("mn,n->m", self.compute_kernel(batch), coefficients) for batch in batches]
        )


def _solve_loo(products: Array, weights: Array, targets: Array, ridge: float) -> tuple[Array, Array, Array]:
    """Return the RBF kernel matrix, its regularised inverse and the leave-one-out residuals (Eq. 5.12).

    `products` are the points' (groups, n, n) inner products, and `weights` is (groups,) or (m, groups).
    """
    weighted = np.tensordot(weights, products, 1)
    norms = weighted.diagonal(axis1=-2, axis2=-1)
    kernel = np.exp(np.minimum(2 * weighted - norms[..., None, :] - norms[..., None], 0))
    inverse = np.linalg.inv(kernel + ridge * np.eye(len(targets)))
    return kernel, inverse, inverse @ targets / inverse.diagonal(axis1=-2, axis2=-1)


def compute_loo_log_likelihood(products: Array, weights: Array, targets: Array, ridge: float) -> Array:
    """Return the leave-one-out log likelihood of `targets` for each row of the (m, groups) `weights`."""
    *_, residuals = _solve_loo(products, weights, targets, ridge)
    return np.asarray(-len(targets) / 2 * np.log(np.mean(residuals**2, axis=-1) + _ERROR_FLOOR))


def compute_loo_gradient(products: Array, weights: Array, targets: Array, ridge: float) -> Array:
    """Return the LOO log likelihood's gradient with respect to the log of (groups,) `weights` (Eq. 5.13)."""
    kernel, inverse, residuals = _solve_loo(products, weights, targets, ridge)
    precisions = inverse.diagonal()
    kernel_gradient = (inverse * (residuals**2 / precisions)) @ inverse
    kernel_gradient -= np.outer(inverse @ (residuals / precisions), residuals * precisions)
    distance_gradient = (kernel_gradient + kernel_gradient.T) * kernel
    # The sum over pairs of distance_gradient x squared distance / 2, written in inner products.
    product_gradient = np.diag(distance_gradient.sum(axis=1)) - distance_gradient
    return np.asarray(
        weights * np.tensordot(products, product_gradient) / (np.mean(residuals**2) + _ERROR_FLOOR)
    )


class Float32KernelScorer(ApproximateScorer):
    """The score of `Kernel` as float32 matrix products, which take half the time of the exact scorer.

    It computes max_prediction - regression((x - origin) * scales) + query_scorer(x).
    """

    def __init__(
        self, regression: KernelRidge, origin: Array, scales: Array, query_scorer: Quadratic
    ) -> None:
        self.weights, self._max_prediction = query_scorer.weights, regression.max_prediction
        self._origin, scales = origin.ravel().astype(np.float32), scales.ravel()
        points = regression.training_points + (origin.ravel() - self._origin) * scales
        query = query_scorer.point.ravel() - self._origin.astype(np.float64)
        query_scales = query_scorer.scales.ravel()
        squared_norms = np.vecdot(points, points)
        self._query_squared_norm = float(query_scales @ query**2)
        self._linear_weights = np.vstack([2 * points * scales, -2 * query_scales * query]).T.astype(
            np.float32
        )
        self._square_weights = np.array([scales**2, query_scales], np.float32)
        self._squared_norms = squared_norms.astype(np.float32)
        self._coefficients = regression.dual_coefficients.astype(np.float32)
        # Rounding error grows with the square root of a sum's length, and with the terms that cancel in it.
        self._relative_error = float(np.finfo(np.float32).eps) * (8 + len(scales) ** 0.5)
        self._term_magnitude = (
            float(np.abs(regression.dual_coefficients) @ (2 * squared_norms**0.5 + 1) ** 2)
            + 8 * self._query_squared_norm
        )

    def __call__(self, features: Array) -> Array:
        offsets = features.reshape(len(features), len(self._origin)) - self._origin
        linear = offsets @ self._linear_weights
        squares = np.square(offsets, out=offsets)
        feature_norms, query_distances = (squares @ weights for weights in self._square_weights)
        kernel = linear[:, :-1] - self._squared_norms
        kernel -= feature_norms[:, None]
        np.exp(np.minimum(kernel, 0, out=kernel), out=kernel)
        query_distances += linear[:, -1] + self._query_squared_norm
        return np.asarray(np.maximum(self._max_prediction - kernel @ self._coefficients, 0) + query_distances)

    def get_error_bound(self, distance: float) -> float:
        return float(self._relative_error * (self._term_magnitude + 2 * abs(distance)))
