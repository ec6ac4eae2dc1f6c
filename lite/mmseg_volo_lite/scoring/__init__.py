"""The confusion matrix, `score` and the report."""
