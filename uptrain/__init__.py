"""Convert multi-head attention checkpoints to grouped-query attention, uptrain them and compare."""
