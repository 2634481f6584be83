"""The SQL stores: one schema, one set of queries and one committer, in three dialects."""
