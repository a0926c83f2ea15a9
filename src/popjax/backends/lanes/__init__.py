"""What `xla` and `cpu-kernel` share: a queue of jobs that runs on a batch of lanes.

A lane holds one running episode, and a job is one episode of one member. A lane whose episode ends stores
its score and takes the next job. Finished episodes therefore cost nothing, and memory depends on the size
of the batch, not on the number or the length of the episodes.
"""
