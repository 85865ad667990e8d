"""What all methods that replace units share: their state, ratings, choices and reports."""
