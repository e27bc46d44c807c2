import numpy as np

from mpi_train.report.error_statistics import MOST_POINTS, ThinnedPoints


def test_a_million_points_become_few_and_keep_their_outliers():
    random, thinned, outliers = np.random.default_rng(0), ThinnedPoints(), []
    for start in range(0, 1_000_000, 100_000):
        labels = random.normal(size=100_000)
        predictions = labels + 0.05 * random.normal(size=100_000)
        predictions[7] += 1 + start / 100_000
        predictions[8] = np.nan
        outliers.append(start + 7)
        thinned.add(labels, predictions, start + np.arange(100_000))
    assert MOST_POINTS / 5 < len(thinned.points) <= MOST_POINTS
    assert thinned.counts.sum() == 1_000_000 - 10
    assert set(outliers) <= set(thinned.frames)


def test_equal_labels_and_wild_predictions():
    thinned, predictions = ThinnedPoints(), np.geomspace(1e-9, 1e30, 10_000)
    thinned.add(np.zeros(10_000), predictions, np.arange(10_000))
    assert len(thinned.points) <= MOST_POINTS and thinned.points[:, 1].max() == predictions[-1]
