"""A quantised matrix means what its scheme says, however it is cut and joined."""

import ml_dtypes
import numpy as np
import pytest

from checkpoints_convert import QuantisedMatrix, Scheme
from checkpoints_convert.quantised.random_matrix import random_matrix

INPUTS = 512
SCHEMES = {
    "symmetric": Scheme.symmetric(4, 32, "bfloat16"),
    "short last group": Scheme(4, 96, "float16", "zeros"),
    "channel": Scheme(8, INPUTS, "float32", "zeros"),
    "reordered": Scheme(4, 128, "float16", "zeros", reordered=True),
    "fp8": Scheme.float8(128, "bfloat16"),
    "Q4_K": Scheme(4, 32, "float16", "minima", super_group=256),
    "Q6_K": Scheme(6, 16, "float16", zero_point=32, super_group=256),
}


@pytest.fixture(params=SCHEMES)
def matrix(request):
    return random_matrix(SCHEMES[request.param], (2, 6, INPUTS), np.random.default_rng(0), 10_007)


def test_each_weight_follows_the_formula(matrix):
    scheme, weights = matrix.scheme, matrix.dequantise()
    for expert, row, column in np.random.default_rng(1).integers(matrix.shape, size=(200, 3)):
        at = {"super": column // (scheme.super_group or 1), "codes": column}
        value = {
            name: float(array[expert, row, at.get(name[:5], column // scheme.group)])
            for name, array in matrix.arrays.items()
            if name != "order"
        }
        code = float(np.uint8(value["codes"]).view(ml_dtypes.float8_e4m3fn)) if scheme.fp8 else value["codes"]
        expected = value["scales"] * value.get("super_scales", 1) * (code - value.get("zeros", scheme.zero_point))
        expected -= value.get("minima", 0) * value.get("super_minima", 1)
        place = matrix.order[expert, column] if scheme.reordered else column
        assert weights[expert, row, place] == pytest.approx(expected, rel=1e-6)


def test_a_random_matrix_keeps_the_scale_of_its_input(matrix):
    weights = matrix.dequantise() * INPUTS**0.5
    assert abs(weights.mean()) < 0.1
    assert 0.8 < weights.std() < 1.2


@pytest.mark.parametrize("size", [INPUTS, 256, 192, 176, 640])
def test_pieces_of_columns_hold_the_same_weights_and_then_zeros(matrix, size):
    weights = matrix.dequantise()
    if matrix.scheme.reordered:
        weights = np.take_along_axis(weights, matrix.order[:, None], -1)
    pieces = np.concatenate([matrix.column_piece(index, size).dequantise() for index in range(4)], -1)
    np.testing.assert_array_equal(pieces[..., :INPUTS], weights)
    assert not pieces[..., INPUTS:].any()


def test_rows_are_cut_joined_and_stacked(matrix):
    weights = matrix.dequantise()
    joined = QuantisedMatrix.join_rows([matrix.row_piece(index, 4) for index in range(3)])
    np.testing.assert_array_equal(joined.dequantise(), np.pad(weights, ((0, 0), (0, 6), (0, 0))))
    experts = [{name: array[index] for name, array in matrix.arrays.items()} for index in (1, 0)]
    stacked = QuantisedMatrix.stack(2, lambda index: QuantisedMatrix(matrix.scheme, **experts[index]))
    np.testing.assert_array_equal(stacked.rows(np.array([4, 0])).dequantise(), weights[::-1, [4, 0]])


def test_matrices_with_other_orders_do_not_join():
    parts = [random_matrix(SCHEMES["reordered"], (4, INPUTS), np.random.default_rng(seed), 101) for seed in (0, 1)]
    with pytest.raises(ValueError, match="order of inputs"):
        QuantisedMatrix.join_rows(parts)
