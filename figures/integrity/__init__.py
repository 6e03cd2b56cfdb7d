"""Seals, the Merkle log, receipts and evidence packs."""
