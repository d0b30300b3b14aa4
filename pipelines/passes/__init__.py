"""The portable path: passes that take `tosa` to `linalg`, which IREE compiles for any target.

lowerdeck lowers every operator itself. IREE's own TOSA pipeline refuses many valid graphs and folds or
lowers others wrongly; docs/architecture.md lists each fault beside the pass that avoids it.
"""
