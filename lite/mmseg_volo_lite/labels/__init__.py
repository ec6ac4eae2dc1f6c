"""Classes, class tables and masks."""
