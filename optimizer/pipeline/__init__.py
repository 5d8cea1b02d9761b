"""From a recipe to finished steps: the DAG, keys, the cache, the scheduler and its workers."""
