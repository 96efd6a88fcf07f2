"""Population search: a journal of rounds, whose lanes and winner are ordinary runs."""
