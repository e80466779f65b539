"""The one pipeline that every step takes: prepare, target, sample, commit, draft.

A *row* is up to 1 + K consecutive tokens of one request. Row `i` is the last row of the batch's
request `i`, and only such a row samples. The tokens that a prompt has before it follow as further
rows where they fit a graph, and are otherwise *packed* behind the rows for an eager pass.
"""
