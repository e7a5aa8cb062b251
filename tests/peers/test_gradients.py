"""Tensors get right gradients through every public function."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from tests.cases import OPERATIONS, for_cases
from tests.peers.tensors import MINIATURE, as_function
from tests.targets import REFERENCE


@pytest.mark.parametrize("operation", OPERATIONS)
def test_first_and_second_derivatives_match_finite_differences(operation, effort):
    @for_cases(REFERENCE, operation, 60 * effort, MINIATURE)
    def check(case):
        function, tensors = as_function(case, backend="numpy")

        def finite(*operands):  # a pool's window may hold no cell
            return function(*operands).nan_to_num(0, 0, 0)

        assert gradcheck(finite, tensors, fast_mode=True, check_batched_grad=False)
        assert gradgradcheck(finite, tensors, fast_mode=True)
