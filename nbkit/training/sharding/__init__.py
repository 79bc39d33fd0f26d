"""Splitting a model's weights over the ranks, with FSDP2 or ZeRO-3 (docs/sharding.md)."""
