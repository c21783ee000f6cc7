"""The encoding of a `state_dict()` as tensors and JSON."""

import json
from collections import deque

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tabjepa.training.resume_state import decode_state_dict, encode_state_dict

SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3))
ARRAYS = st.sampled_from([torch.ones(2, dtype=torch.bfloat16), torch.tensor(3), np.arange(3.0), np.float32(2)])
# The strings could be confused with the encoding's type tags and tensor names.
KEYS = st.one_of(st.integers(), st.sampled_from(["dict", "tensor", "0", "keys"]), st.tuples(st.integers()))


def build_containers(items):
    deques = st.builds(deque, st.lists(items), st.just(3))
    return st.lists(items) | st.tuples(items, items) | st.dictionaries(KEYS, items) | deques


@given(state=st.recursive(SCALARS | ARRAYS, build_containers, max_leaves=12))
def test_any_state_round_trips_through_tensors_and_json(state):
    tensors = {}
    encoded = json.loads(json.dumps(encode_state_dict(state, tensors, "state")))
    assert repr(decode_state_dict(encoded, tensors)) == repr(state)
