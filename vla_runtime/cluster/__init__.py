"""Beyond one machine, on Ray: a private cluster, work spread over workers, and replicas behind a front door."""
