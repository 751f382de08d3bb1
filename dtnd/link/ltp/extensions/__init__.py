"""dtnd's private extensions to LTP, which both ends of a link must use.

- Authentication: a trailer extension authenticates checkpoints and control segments.
- Declined bundles: a header extension of a cancel segment lists the bundles that the receiver did not store.
- Probes: a header extension makes a data segment request a report, for rate control.
- Full-scope reports: reports cover a block from offset 0, so claims do not accumulate at the sender, and only
  checkpoints need timers.
"""
