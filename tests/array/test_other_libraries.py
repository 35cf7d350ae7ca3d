"""SciPy and scikit-learn, through their Array API support, give what they give for NumPy."""

import importlib

import numpy as np
import pytest

import cubelet as cb

xp = cb.array

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 40, 5))
LABELS, GUESSES = RANDOM.integers(0, 3, (2, 40))


def assert_close(found, expected):
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    else:
        assert isinstance(found, cb.Array | float)
        np.testing.assert_allclose(np.asarray(found), expected, 1e-9, 1e-12)


SCIPY = {
    "special.logsumexp": lambda f, x, y: f(x, axis=1, b=abs(y)),
    "special.softmax": lambda f, x, y: f(x, axis=0),
    "special.log_softmax": lambda f, x, y: f(x + 0, axis=-1),
    "stats.zscore": lambda f, x, y: f(x),
    "stats.skew": lambda f, x, y: f(x, bias=False),
    "stats.kurtosis": lambda f, x, y: f(x, axis=None),
    "stats.gmean": lambda f, x, y: f(abs(x), weights=abs(y)),
    "stats.entropy": lambda f, x, y: f(abs(x), abs(y)),
    "stats.circmean": lambda f, x, y: f(x, axis=0),
    "stats.describe": lambda f, x, y: tuple(f(x))[1:],
    "stats.ttest_ind": lambda f, x, y: tuple(f(x, y)),
    "stats.pearsonr": lambda f, x, y: tuple(f(x, y, axis=0)),
    "stats.quantile": lambda f, x, y: f(x, 0.3, axis=0),
    "integrate.trapezoid": lambda f, x, y: f(x, y, axis=0),
    "integrate.cumulative_simpson": lambda f, x, y: f(x, dx=3.0, axis=0, initial=0),
    "cluster.vq.whiten": lambda f, x, y: f(x),
    "optimize.rosen_der": lambda f, x, y: f(x[0, :]),
    "differentiate.derivative": lambda f, x, y: f(lambda v: v**3, x[0, :] + 5).df,
    "fft.fft": lambda f, x, y: f(x + 1j * y),
}
SKLEARN = {
    "preprocessing.MinMaxScaler": lambda f, x, y, a, b: f().fit(x).transform(y),
    "preprocessing.StandardScaler": lambda f, x, y, a, b: f().fit(x).transform(y),
    "preprocessing.MaxAbsScaler": lambda f, x, y, a, b: f().fit_transform(x),
    "preprocessing.PolynomialFeatures": lambda f, x, y, a, b: f(2).fit_transform(x),
    "preprocessing.LabelEncoder": lambda f, x, y, a, b: f().fit_transform(a * 3),
    "naive_bayes.GaussianNB": lambda f, x, y, a, b: f().fit(x, a).predict_proba(y),
    "metrics.accuracy_score": lambda f, x, y, a, b: f(a, b, normalize=False),
    "metrics.f1_score": lambda f, x, y, a, b: f(a, b, average=None),
    "metrics.r2_score": lambda f, x, y, a, b: f(x, y, multioutput="raw_values"),
    "metrics.mean_squared_error": lambda f, x, y, a, b: f(x, y),
    "metrics.pairwise.rbf_kernel": lambda f, x, y, a, b: f(x, y),
    "metrics.pairwise.euclidean_distances": lambda f, x, y, a, b: f(x, y),
    "metrics.pairwise.polynomial_kernel": lambda f, x, y, a, b: f(x, y),
    "model_selection.train_test_split": lambda f, x, y, a, b: tuple(f(x, a, random_state=0)),
}


def found_in(package, path):
    where, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{package}.{where}"), name)


@pytest.mark.parametrize("name", SCIPY)
def test_scipy(name):
    use, function = SCIPY[name], found_in("scipy", name)
    assert_close(use(function, xp.asarray(X), xp.asarray(Y)), use(function, X, Y))


@pytest.mark.parametrize("name", SKLEARN)
def test_scikit_learn(name):
    use, function, data = SKLEARN[name], found_in("sklearn", name), (X, Y, LABELS, GUESSES)
    with importlib.import_module("sklearn").config_context(array_api_dispatch=True):
        found = use(function, *map(xp.asarray, data))
    assert_close(found, use(function, *data))
