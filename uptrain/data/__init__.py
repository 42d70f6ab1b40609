"""Text for calibration, training and perplexity."""
