"""`probe`: is this network losing plasticity?"""
