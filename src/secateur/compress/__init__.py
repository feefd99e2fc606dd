"""The `compress` search.

    strategy ── design ──▶ planner ── plan ──▶ builder ── model ──▶ judge ── trial ──▶ log
        ▲                                                                              │
        └──────────────────────────────────── reads ───────────────────────────────────┘

`session` goes round this loop. Only the strategy knows the time, and it knows nothing of torch.
"""
