"""The packed engine: DPO, ORPO and SimPO on unpadded rows in which every shared prefix is computed once."""
