"""Making attention take one layout, whichever would be cheaper."""

from unittest import mock

LAYOUTS = ["sequences", "blocks"]


def attending_by(layout):
    def choose(self, heads, key_heads):
        return self.blocks if layout == "blocks" else None

    return mock.patch("nbkit.training.packed.attention_layouts.Layout.cheaper_blocks", choose)
