"""A student beside its teacher. Every gradient step, of a fit or of uptraining, is taken here."""
