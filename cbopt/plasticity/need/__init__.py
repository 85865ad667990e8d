"""What `plastic` and `rewind` wait for: a change in the data, and a network that has grown."""
