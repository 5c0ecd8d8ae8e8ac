"""The `transformers` convention, run through the FlashAttention path of transformers itself."""

import ast
import functools
import itertools

import torch

from jax_pretrain_data.transforms import Convention, NextToken
from tests.support import causal_loader
from tests.wheels import wheel

BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def running_sums(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    """Stands in for the GPU's kernel: each token gets the sum of the values that it may see."""
    assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q.equal(cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max() and cu_seqlens_q[-1] == len(v)
    return torch.cat([v[start:stop].cumsum(0) for start, stop in itertools.pairwise(cu_seqlens_q.tolist())])


def flash_attention_forward():
    """It is compiled alone, since transformers cannot be installed beside the newest `tokenizers`."""
    with wheel("transformers", "5.27.1") as archive:
        module = ast.parse(archive.read("transformers/modeling_flash_attention_utils.py"))
    module.body = [node for node in module.body if getattr(node, "name", "") == "_flash_attention_forward"]

    def lengths_only(max_seqlen_q, max_seqlen_k, **others):
        return {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}

    kernels = (None, running_sums, None, None, None), (lengths_only, None)
    names = {
        "torch": torch,
        "partial": functools.partial,
        "lazy_import_flash_attention": lambda name: kernels,
    }
    names["fa_peft_integration_check"] = lambda *states_and_type: states_and_type[:3]
    exec(compile(module, "transformers", "exec"), names)
    return names["_flash_attention_forward"]


def test_the_bounds_keep_the_documents_of_several_rows_apart():
    keys = {"transforms": [NextToken(), Convention(name="transformers")], "micro_batch": {"size": 2}}
    batch = causal_loader([[1] * 3, [1] * 2, [1] * 4], 5, "best_fit", batch_size=2, **keys).batch(0)
    values = torch.tensor(batch["input_ids"])[..., None, None]
    bounds = {name: torch.tensor(batch[name][0]) for name in BOUNDS}
    seen = flash_attention_forward()(values, values, values, None, 5, True, **bounds)
    assert sorted(seen[..., 0, 0].tolist()) == [[1, 2, 3, 1, 2], [1, 2, 3, 4, 0]]
