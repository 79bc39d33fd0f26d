"""How the weights are spread over the ranks: copies, FSDP2 or ZeRO-3."""
