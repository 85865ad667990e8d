"""`lifelong` against rivals that are tuned for each problem: make lifelong"""
