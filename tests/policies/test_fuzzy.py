import numpy as np
import pytest

from dra_daemon.policies.fuzzy import firing, triangles


@pytest.mark.parametrize(
    ("position", "degrees"),
    [(-5, [1, 0, 0]), (0.25, [0.75, 0.25, 0]), (1, [0, 1, 0]), (np.inf, [0, 0, 1])],
)
def test_a_position_belongs_to_its_neighbouring_categories(position, degrees):
    assert triangles(np.array([position]), 3).tolist() == [degrees]


def test_rules_are_normalised_products_with_the_last_input_varying_fastest():
    fired = firing([np.array([[1.0, 3.0]]), np.array([[0.2, 0.0, 0.6]])])
    assert fired[0] * 16 == pytest.approx([1, 0, 3, 3, 0, 9])


def test_each_pool_fires_its_own_rules():
    fired = firing([triangles(np.array([0.0, 1.0]), 2), triangles(np.array([1.0, 0.5]), 2)])
    assert fired.tolist() == [[0, 1, 0, 0], [0, 0, 0.5, 0.5]]
