"""A worker's extension that counts the forms in which a sparse model's packed tokens run."""

from collections import Counter

from vllm_ascend_mtp.attention import sparse, sparse_context, token_split
from vllm_ascend_mtp.step import batch

sparse_context.POSITIONS_AT_A_TIME = 512  # What only very long contexts would reach.
_forms = Counter()
_attend_packed = sparse.SparseAttention.attend_packed
_weights_move_less, _cut = token_split._weights_move_less, batch.cut


def _counted_exchange(*arguments):
    answer = _weights_move_less(*arguments)
    _forms["weights gathered" if answer else "latents traded"] += 1
    return answer


def _counted_packed(layer, queries, key_up, value_up, cache, prefill, scale):
    runs, split, tokens = prefill.runs, prefill.split, prefill.tokens.stop - prefill.tokens.start
    message = sparse_context.blocks_at_a_time(cache.latents.entries.shape[1], layer._shard)
    seen = {
        "by heads": split is None,
        "fewer tokens than pieces": split is not None and tokens < 2 * len(split.dealt),
        "selections copied": runs[0].owners is not None,
        "context gathered": runs[0].gathered is not None,
        "several groups": len(runs) > 1,
        "several messages": runs[0].gathered is not None and len(runs[0].gathered) > message,
    }
    _forms.update(form for form, applies in seen.items() if applies)
    return _attend_packed(layer, queries, key_up, value_up, cache, prefill, scale)


token_split._weights_move_less = _counted_exchange
sparse.SparseAttention.attend_packed = _counted_packed


class SparseWindows:
    def pack_every_prompt(self):
        batch.cut = lambda leading, lens, width, max_rows: _cut(leading, lens, width, len(lens))

    def sparse_forms(self):
        """Since the last call."""
        forms = dict(_forms)
        _forms.clear()
        return forms
