"""Generation, scoring, statistics, baselines, comparisons and the report."""
