"""From a name and flags to the config that runs."""
